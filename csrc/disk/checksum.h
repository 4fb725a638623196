// CRC-32C (Castagnoli), with the processor's instruction where it has one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvflow::disk {

// `previous` is the CRC of the bytes that come before these.
uint32_t crc32c(const void* data, size_t size, uint32_t previous = 0);

// The same value from tables alone.
uint32_t crc32c_portable(const void* data, size_t size, uint32_t previous = 0);

// Copies the bytes too, in the same pass over them.
uint32_t crc32c_copying(uint8_t* target, const uint8_t* source, size_t size, uint32_t previous);

}  // namespace kvflow::disk
