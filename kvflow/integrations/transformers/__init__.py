"""Runs a stock Hugging Face model with its KV and recurrent state in kvflow's pages."""

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        "this integration needs torch and transformers; install kvflow[transformers]"
    ) from error

from kvflow.integrations.transformers.paged_model import PagedModel
from kvflow.integrations.transformers.support import model_spec

__all__ = ["PagedModel", "model_spec"]
