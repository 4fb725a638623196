// Device memory is host memory, committed on first touch and protected until access is granted.

constexpr int kLazy = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

static void* pointer(uint64_t address) { return reinterpret_cast<void*>(address); }
static uint64_t size_of(uint64_t bytes) { return bytes; }
static uint64_t size_of(const Mapped& mapped) { return mapped.bytes; }

// The range of `ranges` that holds all of [address, address + bytes), or null.
template <typename Ranges>
static typename Ranges::value_type* holder(Ranges& ranges, uint64_t address, uint64_t bytes) {
  auto range = ranges.upper_bound(address);
  if (range == ranges.begin()) return nullptr;
  --range;
  return address + bytes <= range->first + size_of(range->second) ? &*range : nullptr;
}

template <typename Ranges>
static bool overlaps(Ranges& ranges, uint64_t address, uint64_t bytes) {
  const auto next = ranges.lower_bound(address);
  return holder(ranges, address, 1) || (next != ranges.end() && next->first < address + bytes);
}

Kind standin::classify(uint64_t address, uint64_t bytes) {
  const auto* mapping = holder(state.mappings, address, bytes);
  if (mapping && mapping->second.accessible) return Kind::kDevice;
  return holder(state.registrations, address, bytes) ? Kind::kPinned : Kind::kUnusable;
}

static uint64_t free_bytes() {
  uint64_t left = state.settings["total_bytes"];
  for (const auto& [address, mapped] : state.mappings) left -= mapped.bytes;
  return left;
}

static void let_operations_end(Lock& lock) {
  state.changed.wait(lock, [] { return state.running == 0; });
}

ENTRY(cuMemGetInfo, size_t* available, size_t* total) {
  ENTER("cuMemGetInfo", kContext);
  *available = free_bytes();
  *total = state.settings["total_bytes"];
  return CUDA_SUCCESS;
}

ENTRY(cuMemGetAllocationGranularity, size_t* granule, const CUmemAllocationProp*,
      CUmemAllocationGranularity_flags) {
  ENTER("cuMemGetAllocationGranularity", kNothing);
  *granule = kGranule;
  return CUDA_SUCCESS;
}

ENTRY(cuMemAddressReserve, CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
      unsigned long long) {
  ENTER("cuMemAddressReserve", kContext);
  if (bytes == 0 || bytes % kGranule) return violation("a reservation is not whole granules");
  void* const base = mmap(nullptr, bytes + kGranule, PROT_NONE, kLazy, -1, 0);
  if (base == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const uint64_t head = -reinterpret_cast<uint64_t>(base) % kGranule;
  *address = reinterpret_cast<uint64_t>(base) + head;
  munmap(base, head);
  munmap(pointer(*address + bytes), kGranule - head);
  state.reservations[*address] = bytes;
  return CUDA_SUCCESS;
}

ENTRY(cuMemAddressFree, CUdeviceptr address, size_t bytes) {
  ENTER("cuMemAddressFree", kContextEvenIfFailed);
  const auto* reservation = holder(state.reservations, address, bytes);
  if (!reservation || reservation->second != bytes) return violation("freeing unknown addresses");
  if (overlaps(state.mappings, address, bytes)) return violation("freeing mapped addresses");
  state.reservations.erase(address);
  munmap(pointer(address), bytes);
  return state.sticky;
}

ENTRY(cuMemCreate, CUmemGenericAllocationHandle* handle, size_t bytes,
      const CUmemAllocationProp* properties, unsigned long long) {
  ENTER("cuMemCreate", kContext);
  if (bytes == 0 || bytes % kGranule) return violation("an allocation is not whole granules");
  if (properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return violation("an allocation has the wrong properties");
  }
  if (bytes > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  state.allocations[*handle = new_handle()] = bytes;
  return CUDA_SUCCESS;
}

ENTRY(cuMemRelease, CUmemGenericAllocationHandle handle) {
  ENTER("cuMemRelease", kContextEvenIfFailed);
  return state.allocations.erase(handle) ? state.sticky : violation("releasing an unknown handle");
}

ENTRY(cuMemMap, CUdeviceptr address, size_t bytes, size_t offset,
      CUmemGenericAllocationHandle handle, unsigned long long) {
  ENTER("cuMemMap", kContext);
  if (!state.allocations.contains(handle) || state.allocations[handle] != bytes || offset) {
    return violation("a mapping is not one whole allocation");
  }
  if (address % kGranule || !holder(state.reservations, address, bytes) ||
      overlaps(state.mappings, address, bytes)) {
    return violation("a mapping is misaligned, unreserved or mapped already");
  }
  state.mappings[address] = {bytes};
  return CUDA_SUCCESS;
}

ENTRY(cuMemSetAccess, CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access,
      size_t count) {
  ENTER("cuMemSetAccess", kContext);
  auto* mapping = holder(state.mappings, address, bytes);
  if (!mapping || mapping->second.bytes != bytes) return violation("access to unmapped memory");
  if (count != 1 || access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
      access->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return violation("access is not read and write, for the device");
  }
  mapping->second.accessible = true;
  mprotect(pointer(address), bytes, PROT_READ | PROT_WRITE);
  std::memset(pointer(address), 0xCD, 256);  // New GPU memory is not promised to be zero.
  return CUDA_SUCCESS;
}

ENTRY(cuMemUnmap, CUdeviceptr address, size_t bytes) {
  ENTER("cuMemUnmap", kContextEvenIfFailed);
  let_operations_end(lock);
  const auto* mapping = holder(state.mappings, address, bytes);
  if (!mapping || mapping->second.bytes != bytes) return violation("unmapping part of a mapping");
  state.mappings.erase(address);
  mmap(pointer(address), bytes, PROT_NONE, kLazy | MAP_FIXED, -1, 0);
  return state.sticky;
}

ENTRY(cuMemHostRegister, void* start, size_t bytes, unsigned) {
  ENTER("cuMemHostRegister", kContext);
  const auto address = reinterpret_cast<uint64_t>(start);
  if (bytes == 0 || bytes > 2ULL << 30) return violation("pinning nothing, or over 2 GiB at once");
  if (overlaps(state.registrations, address, bytes)) return violation("pinning memory twice");
  state.registrations[address] = bytes;
  return CUDA_SUCCESS;
}

ENTRY(cuMemHostUnregister, void* start) {
  ENTER("cuMemHostUnregister", kContextEvenIfFailed);
  let_operations_end(lock);
  if (state.registrations.erase(reinterpret_cast<uint64_t>(start))) return state.sticky;
  return violation("unpinning memory that is not pinned");
}

ENTRY(cuMemsetD8Async, CUdeviceptr address, unsigned char value, size_t bytes, CUstream handle) {
  ENTER("cuMemsetD8Async", kContext);
  FIND_STREAM(stream, handle);
  const auto valid = [=] {
    return classify(address, bytes) == Kind::kDevice || !violation("setting unusable memory");
  };
  if (!valid()) return CUDA_ERROR_INVALID_VALUE;
  enqueue(*stream, {.valid = valid, .run = [=] {
                      // Whole pages are zeroed by dropping them, so a huge pool stays untouched.
                      const uint64_t page = getpagesize();
                      const uint64_t head = std::min<uint64_t>(bytes, -address % page);
                      const uint64_t body = value ? 0 : (bytes - head) / page * page;
                      std::memset(pointer(address), value, head);
                      madvise(pointer(address + head), body, MADV_DONTNEED);
                      std::memset(pointer(address + head + body), value, bytes - head - body);
                    }});
  return CUDA_SUCCESS;
}
