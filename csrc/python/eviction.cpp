// What callers tell eviction: whose a request is, and whether its conversation will return.
#include "eviction/eviction.h"

#include "python/core.h"

namespace kvflow {
namespace {

Eviction& eviction(Books& books) { return static_cast<Eviction&>(*books.pages.policy); }

}  // namespace

void bind_eviction(nb::class_<Books>& books) {
  books
      .def("expect_return",
           [](Books&, Sequence& sequence, float seconds) {
             if (sequence.open) Notes::of(sequence).returns_within = seconds;
           })
      .def("set_tenant",
           [](Books& self, Sequence& sequence, TenantId tenant) {
             eviction(self).ranking.quotas.name(tenant);
             if (sequence.open) Notes::of(sequence).tenant = tenant;
           })
      .def("set_quota",
           [](Books& self, TenantId tenant, int64_t device, int64_t host) {
             eviction(self).ranking.quotas.set(tenant, kDevice, device);
             eviction(self).ranking.quotas.set(tenant, kHost, host);
             eviction(self).ranking.quotas.enforce();
           })
      .def("cached_bytes", [](Books& self, TenantId tenant, Tier tier) {
        return eviction(self).ranking.quotas.cached(tenant, tier);
      });
}

}  // namespace kvflow
