// Trades four words of a fragment, from four neighbouring tiles, for 16 contiguous bytes of the same row.
// Through shared memory that takes two instructions, where TransposeInQuad takes sixteen.
#pragma once

#include "gpu/attention/nvidia/matrices.h"

namespace oa::gpu::sm90 {

// One for each warp.
class alignas(16) Transposer {
 public:
  OA_DEVICE void ToRows(uint32_t (&words)[4]) {
    StoreMatrices(SharedAddress(OfMatrix()), words);
    __syncwarp();
    const uint4 piece = *OfRow();
    words[0] = piece.x, words[1] = piece.y, words[2] = piece.z, words[3] = piece.w;
    __syncwarp();
  }

 private:
  // Swizzled, so that the eight rows of a tile lie on different banks.
  OA_DEVICE uint4* Piece(unsigned row, unsigned tile) { return pieces_ + (row * 4 + (tile ^ row / 2)); }
  OA_DEVICE uint4* OfRow() { return Piece(threadIdx.x % 32 / 4, threadIdx.x % 4); }
  OA_DEVICE uint4* OfMatrix() { return Piece(threadIdx.x % 8, threadIdx.x % 32 / 8); }

  uint4 pieces_[32];
};

}  // namespace oa::gpu::sm90
