// The 16 rows of a warp on their way between global memory, where they move as whole rows, and its fragments.
#pragma once

#include "gpu/attention/nvidia/matrices.h"
#include "gpu/common/divisor.h"

namespace oa::gpu::sm90 {

// Where the rows of a column (Tiling) lie in Q or in the output, in bytes from the first.
class RowSteps {
 public:
  template <class Void>
  RowSteps(const TokenView<Void>& view, int pack)
      : head_(static_cast<int>(2 * view.head_stride)), token_(static_cast<int>(2 * view.token_stride) - pack * head_) {}

  OA_DEVICE int64_t Offset(int row, const Divisor& by_pack) const {
    return int64_t{row} * head_ + int64_t{row / by_pack} * token_;
  }

 private:
  int head_, token_;  // a token's step is what its heads leave
};

// In shared memory. A warp fetches the next rows of Q while it computes, and sends the output through the same place.
template <int kChannels>
class alignas(16) WarpRows {
  static constexpr int kChunks = kChannels / kChunk;
  static constexpr int kLanes = kChunks > 4 && kChunks <= 8 ? 8 : 4;  // that share a row

 public:
  // From `address(row)`, with zeros from `channels` on.
  template <class Address>
  OA_DEVICE void Fetch(int channels, Address address) {
    ForEachChunk([&](int row, int chunk) {
      CopyAsync(SharedAddress(&chunks_[row][chunk]), address(row) + 16 * chunk, chunk * kChunk < channels);
    });
    CommitCopies();
  }

  // What was fetched, as the left operand of products.
  OA_DEVICE void Take(uint32_t (&words)[kChannels / 4]) {
    AwaitCopies<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks / 2; ++i) LoadMatrices(OfMatrices(i), reinterpret_cast<uint32_t (&)[4]>(words[4 * i]));
    __syncwarp();
  }

  // Sends the first `rows` and `channels` to `address(row)`. `pair(i)` is elements 2i and 2i + 1 of the fragment.
  template <class Pair, class Address>
  OA_DEVICE void Send(int rows, int channels, Pair pair, Address address) {
#pragma unroll
    for (int i = 0; i < kChunks / 2; ++i) {
      StoreMatrices(OfMatrices(i), {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)});
    }
    __syncwarp();
    ForEachChunk([&](int row, int chunk) {
      StoreWhole(address(row) + 16 * chunk, chunks_[row][chunk], row < rows && chunk * kChunk < channels);
    });
    __syncwarp();
  }

 private:
  template <class Move>
  static OA_DEVICE void ForEachChunk(Move move) {
#pragma unroll
    for (int row = 0; row < 16; row += 32 / kLanes) {
#pragma unroll
      for (int first = 0; first < kChunks; first += kLanes) {
        const int chunk = first + threadIdx.x % kLanes;
        if (first + kLanes <= kChunks || chunk < kChunks) move(row + threadIdx.x % 32 / kLanes, chunk);
      }
    }
  }

  // The four matrices of 16 channels.
  OA_DEVICE uint32_t OfMatrices(int i) const {
    return SharedAddress(&chunks_[threadIdx.x % 16][threadIdx.x % 32 / 16]) + 32 * i;
  }

  uint4 chunks_[16][kChunks + 1];  // an odd pitch puts the eight rows of a matrix on different banks
};

}  // namespace oa::gpu::sm90
