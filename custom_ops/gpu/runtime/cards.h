// The shared memory of the NVIDIA cards that we support, from the CUDA C++ Programming Guide's table of compute
// capabilities. The mma.sync kernel proves against this list, as it is compiled, that its tiles fit.
#pragma once

namespace oa::gpu {

// In bytes.
struct SharedLimits {
  int per_block;
  int per_multiprocessor;
};

struct Card {
  int capability;
  SharedLimits shared;
};

inline constexpr Card kCards[] = {
    {75, {64 << 10, 64 << 10}},     // T4, RTX 20
    {80, {163 << 10, 164 << 10}},   // A100
    {86, {99 << 10, 100 << 10}},    // A10, RTX 30
    {89, {99 << 10, 100 << 10}},    // L4, RTX 40
    {90, {227 << 10, 228 << 10}},   // H100, H200
    {100, {227 << 10, 228 << 10}},  // B200
    {120, {99 << 10, 100 << 10}},   // RTX 50
};

// Older tensor cores multiply float16 alone.
inline constexpr int kFirstWithAllTypes = 80;

}  // namespace oa::gpu
