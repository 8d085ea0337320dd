#include "cpu/key_tiles.h"

#include <algorithm>
#include <cstring>

namespace oa::cpu {

namespace {

// Every fused model has a key mask, and asking for its type at each key cost decode a tenth of its time.
int CountUntilZero(const Integers& values, int64_t offset, int most) {
  const auto count = [&](auto zero) {
    const auto* first = static_cast<const decltype(zero)*>(values.data) + offset;
    return static_cast<int>(std::find(first, first + most, zero) - first);
  };
  if (values.type == DataType::kInt64) return count(int64_t{0});
  return values.type == DataType::kInt32 ? count(int32_t{0}) : count(uint8_t{0});
}

}  // namespace

size_t KeyWalker::MemoryBytes(const AttentionProblem& p) { return p.mask.blocks.rows ? p.mask.blocks.blocks : 0; }

KeyWalker::KeyWalker(const AttentionProblem& p, const Sequence& sequence, const Task& task, char* memory)
    : p_(p),
      sequence_(sequence),
      queries_(task.tile),
      listed_(memory),
      position_(task.keys.begin),
      end_(task.keys.end) {
  if (p.mask.blocks.rows && position_ < end_) MarkListedBlocks();
}

void KeyWalker::MarkListedBlocks() {
  const BlockLayout& blocks = p_.mask.blocks;
  const int64_t layout = (queries_.kv_head * p_.group() + queries_.member) % blocks.layouts;
  const int block_row = (sequence_.query_position + queries_.first_query) / blocks.block_size;
  const int32_t* offsets = blocks.rows + layout * (blocks.blocks + 1) + block_row;
  std::memset(listed_, 0, (end_ - 1) / blocks.block_size + 1);
  for (int i = offsets[0]; i < offsets[1]; ++i) listed_[blocks.cols[layout * blocks.width + i]] = 1;
}

// Skips hidden keys, then returns how many visible ones follow in adjacent rows. It may skip some and return 0.
int KeyWalker::FindRun(int longest) {
  int end = end_;
  if (p_.mask.blocks.rows) {
    const int size = p_.mask.blocks.block_size, block = position_ / size;
    end = static_cast<int>(std::min<int64_t>(end, int64_t{block + 1} * size));
    if (!listed_[block]) position_ = end;
  }
  if (p_.cache.paging.table) end = std::min(end, (position_ | (p_.cache.rows - 1)) + 1);
  if (!p_.mask.keys) return std::min(end - position_, longest);

  while (position_ < end && !KeyIsUnmasked(p_.mask, queries_.entry, position_)) ++position_;
  const int64_t offset = queries_.entry * p_.mask.keys_stride + position_;
  return CountUntilZero(p_.mask.keys, offset, std::min(end - position_, longest));
}

// Whether the way from one key to the next leaves its page, or skips a block of the layout.
bool KeyWalker::Jumps(int from, int to) const {
  if (p_.cache.paging.table) return (from ^ to) >= p_.cache.rows;
  return p_.mask.blocks.rows && to - from > p_.mask.blocks.block_size;
}

void KeyWalker::Next(KeyTile& tile, int capacity) {
  const int64_t key_stride = p_.cache.key.row_stride, value_stride = p_.cache.value.row_stride;
  int count = 0;
  while (count < capacity && position_ < end_) {
    const int run = FindRun(capacity - count), first = position_;
    if (run == 0) continue;
    const CacheSlot slot = FindSlot(p_.cache, sequence_, queries_.entry, first);
    if (count && queries_.narrow && Jumps(tile.position[count - 1], first)) break;
    position_ += run;
    if (slot.block < 0) continue;
    const char* key = p_.cache.key.Row(slot.block, queries_.kv_head, slot.row);
    const char* value = p_.cache.value.Row(slot.block, queries_.kv_head, slot.row);
    for (int i = 0; i < run; ++i, key += key_stride, value += value_stride) {
      tile.position[count + i] = first + i;
      tile.key[count + i] = key;
      tile.value[count + i] = value;
    }
    count += run;
  }
  tile.count = count;
  for (; count % kKeyGroup; ++count) {
    tile.position[count] = static_cast<int>(kMaxLength);  // past the end of every row's range
    tile.key[count] = tile.key[count - 1];
    tile.value[count] = tile.value[count - 1];
  }
}

}  // namespace oa::cpu
