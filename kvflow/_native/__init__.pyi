from kvflow._native import copy as copy
from kvflow._native import core as core
from kvflow._native import disk as disk
from kvflow._native import keyed as keyed
from kvflow._native import valkey as valkey
