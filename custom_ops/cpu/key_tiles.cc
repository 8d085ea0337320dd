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

// Where the stream leaves the block of the layout that it begins in.
int BlockEnd(const BlockLayout& blocks, KeyRange stream) {
  return static_cast<int>(
      std::min<int64_t>(stream.end, int64_t{stream.begin / blocks.block_size + 1} * blocks.block_size));
}

}  // namespace

size_t KeyWalker::MemoryBytes(const AttentionProblem& p) { return p.mask.blocks.rows ? p.mask.blocks.blocks : 0; }

KeyWalker::KeyWalker(const AttentionProblem& p, const Sequence& sequence, const Task& task, TileShape shape,
                     char* memory)
    : p_(p),
      sequence_(sequence),
      queries_(task.tile),
      listed_(memory),
      max_streams_(shape.streams),
      share_(shape.keys / shape.streams),
      streams_{task.keys} {
  if (p.mask.blocks.rows && task.keys.begin < task.keys.end) MarkListedBlocks(task.keys.end);
  SkipHidden(streams_[0]);
  count_ = streams_[0].begin < streams_[0].end;
}

void KeyWalker::MarkListedBlocks(int end) {
  const BlockLayout& blocks = p_.mask.blocks;
  const int64_t layout = (queries_.kv_head * p_.group() + queries_.member) % blocks.layouts;
  const int block_row = (sequence_.query_position + queries_.first_query) / blocks.block_size;
  const int32_t* offsets = blocks.rows + layout * (blocks.blocks + 1) + block_row;
  std::memset(listed_, 0, (end - 1) / blocks.block_size + 1);
  for (int i = offsets[0]; i < offsets[1]; ++i) listed_[blocks.cols[layout * blocks.width + i]] = 1;
}

void KeyWalker::SkipHidden(KeyRange& stream) const {
  const BlockLayout& blocks = p_.mask.blocks;
  while (stream.begin < stream.end) {
    if (blocks.rows && !listed_[stream.begin / blocks.block_size]) {
      stream.begin = BlockEnd(blocks, stream);
    } else if (KeyIsUnmasked(p_.mask, sequence_, queries_.entry, stream.begin)) {
      return;
    } else {
      ++stream.begin;
    }
  }
}

// How many visible keys a stream begins with, in adjacent rows.
int KeyWalker::CountRun(KeyRange stream, int longest) const {
  int end = p_.mask.blocks.rows ? BlockEnd(p_.mask.blocks, stream) : stream.end;
  if (p_.cache.paging.table) end = std::min(end, (stream.begin | (p_.cache.rows - 1)) + 1);
  const int most = std::min(end - stream.begin, longest);
  const TokenIntegers& mask = p_.mask.keys;
  if (!mask) return most;
  return CountUntilZero(mask.values, queries_.entry * mask.batch_stride + sequence_.first_token + stream.begin, most);
}

// Whether the way from one key to the next leaves its page, or skips a block of the layout.
bool KeyWalker::Jumps(int from, int to) const {
  if (p_.cache.paging.table) return (from ^ to) >= p_.cache.rows;
  return p_.mask.blocks.rows && to - from > p_.mask.blocks.block_size;
}

// Moves a stream's share to the tile. For a decode task, which fetches by address, it ends early where the rows jump.
void KeyWalker::Take(KeyRange& stream, KeyTile& tile) const {
  const int64_t key_stride = p_.cache.key.row_stride, value_stride = p_.cache.value.row_stride;
  const int start = tile.count;
  int count = start;
  while (count < start + share_ && stream.begin < stream.end) {
    const int first = stream.begin;
    if (count > start && queries_.decode && Jumps(tile.position[count - 1], first)) break;
    const int run = CountRun(stream, start + share_ - count);
    const CacheSlot slot = FindSlot(p_.cache, sequence_, queries_.entry, first);
    stream.begin += run;
    SkipHidden(stream);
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
}

// Halves the longest stream, unless it is down to one share. This both makes the streams and replaces those that end
// early, as under padding or a layout.
bool KeyWalker::SplitLongest() {
  KeyRange* longest = std::max_element(streams_, streams_ + count_,
                                       [](KeyRange a, KeyRange b) { return a.end - a.begin < b.end - b.begin; });
  if (longest->end - longest->begin <= share_) return false;
  KeyRange rest{longest->begin + RoundUp((longest->end - longest->begin) / 2, share_), longest->end};
  longest->end = rest.begin;
  SkipHidden(rest);
  if (rest.begin < rest.end) {
    std::copy_backward(longest + 1, streams_ + count_, streams_ + count_ + 1);
    longest[1] = rest;
    ++count_;
  }
  return true;
}

void KeyWalker::Next(KeyTile& tile) {
  while (count_ > 0 && count_ < max_streams_ && SplitLongest()) continue;
  tile.count = 0;
  for (int i = 0; i < count_; ++i) Take(streams_[i], tile);
  count_ = std::remove_if(streams_, streams_ + count_, [](KeyRange s) { return s.begin >= s.end; }) - streams_;
  for (int i = tile.count; i % kKeyGroup; ++i) {
    tile.position[i] = kMaxLength;  // past the end of every row's range
    tile.key[i] = tile.key[i - 1];
    tile.value[i] = tile.value[i - 1];
  }
}

}  // namespace oa::cpu
