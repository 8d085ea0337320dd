// What the roles of the Hopper kernel share: tile sizes, shared memory, and the barriers that pass it between them.
#pragma once

#include "gpu/attention/sm90/tma.h"
#include "gpu/attention/sm90/transposer.h"
#include "gpu/common/spans.h"

namespace oa::gpu::sm90 {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kQueryLoaders = 64;  // threads
inline constexpr int kPlannedTiles = 8;   // how far the planner may run ahead
// Needs no barrier against overwriting, because every work item has a tile.
inline constexpr int kItemRing = 2 * kPlannedTiles;

template <class T, int kKeySize, int kValueSize, Variant kVariant>
struct Shape {
  using Data = T;
  static constexpr bool kCapped = kVariant == kCappedOnly, kGeneral = kVariant == kAnyOptions;
  static constexpr int kKeyChannels = kKeySize, kValueChannels = kValueSize;
  static constexpr int kKeyPanels = CeilDiv(kKeySize, kPanel), kValuePanels = CeilDiv(kValueSize, kPanel);
  // A warpgroup's registers hold the sums of 256 channels. With more, both take the same rows, and half the channels.
  static constexpr bool kSharesRows = kValueSize > 256;
  static constexpr int kRows = kSharesRows ? 64 : 128;
  static constexpr int kGroupChannels = kSharesRows ? kValueSize / 2 : kValueSize;
  // The registers bound the keys of a tile, and 227 KiB of shared memory the buffers.
  static constexpr int kSpans = kValueSize > 128 ? 1 : 2;
  static constexpr int kKeys = kSpans * kSpan;
  static constexpr int kStages = kKeySize <= 64 ? 4 : kKeySize <= 256 ? 2 : 1;
  static constexpr int kQueryBuffers = kKeySize <= 128 ? 2 : 1;
  static constexpr int kConsumerRegisters = kValueSize > 128 ? 224 : 216;
  static constexpr int kLoaderRegisters = 504 - 2 * kConsumerRegisters;
  static constexpr int kPanelBytes = kKeys * kPanelRowBytes;
};

// A ring of buffers that one role fills and the consumers empty. `n` counts all the fillings.
template <int kSlots, int kBytes>
struct Channel {
  static constexpr int kSlotBytes = kBytes;
  using Buffers = char[kSlots][kBytes];

  OA_DEVICE void Init(int fillers, int releases = kConsumerWarps) {
    for (int i = 0; i < kSlots; ++i) full[i].Init(fillers), empty[i].Init(releases);
  }
  static OA_DEVICE unsigned Slot(unsigned n) { return n % kSlots; }
  OA_DEVICE Barrier& Full(unsigned n) { return full[Slot(n)]; }
  OA_DEVICE void AwaitEmpty(unsigned n) { empty[Slot(n)].Await(n / kSlots - 1); }
  OA_DEVICE void AwaitFull(unsigned n) { Full(n).Await(n / kSlots); }
  OA_DEVICE Barrier& Empty(unsigned n) { return empty[Slot(n)]; }
  // For a whole warp.
  OA_DEVICE void Release(unsigned n) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) Empty(n).Arrive();
  }

  Barrier full[kSlots];
  Barrier empty[kSlots];
};

// The keys of one stage: any spans, so that sparse blocks of 64 fill it too. A missing span is zeros, with no live key.
template <int kSpans>
struct KeyTile {
  enum Flag : uint32_t {
    kMasked = 1,  // some row does not see some key
    kDirty = 2,   // some value may be NaN
    kLast = 4,    // of its work item
    kFaulty = 8,
    kEnd = 16,  // no tile: the work is done
  };
  uint32_t flags;
  int first_key[kSpans];
  uint64_t live[kSpans];
  uint64_t listed[kSpans][kMaxBlockRows];
  int head;
  CacheSlot slots[kSpans][kRuns];  // of the box that starts at each run
};

template <class Shape>
struct Shared {
  using QueryChannel = Channel<Shape::kQueryBuffers, Shape::kKeyPanels * Shape::kRows * kPanelRowBytes>;
  using PlanChannel = Channel<kPlannedTiles, sizeof(KeyTile<Shape::kSpans>)>;
  using KeyChannel = Channel<Shape::kStages, Shape::kKeyPanels * Shape::kPanelBytes>;
  using ValueChannel = Channel<Shape::kStages, Shape::kValuePanels * Shape::kPanelBytes>;

  typename QueryChannel::Buffers query_data;
  typename KeyChannel::Buffers key_data;
  typename ValueChannel::Buffers value_data;
  QueryChannel queries;
  KeyChannel keys;
  ValueChannel values;
  PlanChannel plans;

  Barrier announced[kItemRing];
  QueryTile items[kItemRing];  // one with no rows ends the kernel
  KeyTile<Shape::kSpans> key_tiles[kPlannedTiles];
  SpanTable table;
  Transposer transposers[kConsumerWarps];
};

}  // namespace oa::gpu::sm90
