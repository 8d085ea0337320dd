#include "core/contiguous_cache.h"

#include "core/attention_inputs.h"

namespace oa {
namespace {

Shape CacheShape(const AttentionProblem& p, int rows, int channels) {
  return {p.batch, p.kv_heads, rows, StoredChannels(p.cache.type, channels)};
}

size_t CacheBytes(const AttentionProblem& p, int rows, int channels) {
  return Shape{p.batch, p.kv_heads, rows, RowBytes(p.cache.type, channels)}.Elements();
}

CacheView ViewOfCache(const AttentionProblem& p, void* data, int rows, int channels) {
  const int64_t row = RowBytes(p.cache.type, channels);
  return {static_cast<char*>(data), row * rows * p.kv_heads, row * rows, row};
}

void CheckTotal(const AttentionProblem& p, int past_rows) {
  const int total = p.lengths.total;
  if (total > past_rows && total != past_rows + p.key_length) {
    Reject("total_sequence_length must be at most the ", past_rows, " rows of past_key, or those plus the ",
           p.key_length, " new keys, but is ", total);
  }
  const int chunk = p.key_length ? p.key_length : p.mask.causal ? p.query_length : 0;
  if (total < chunk) Reject("total_sequence_length must be at least the ", chunk, " new tokens, but is ", total);
}

// K or V on its way from past to present.
struct Route {
  CacheView past;
  CacheView present;  // no data if the node lacks the output
  CacheView working;  // what attention appends to and reads
};

}  // namespace

ContiguousCache::ContiguousCache(AttentionProblem& p, const Tensor& past_key, const Tensor& past_value, bool sliding,
                                 bool exact_total)
    : past_key_(past_key), past_value_(past_value), exact_total_(exact_total && !sliding) {
  ExpectBothOrNeither(past_key, past_value);
  if (past_key) {
    constexpr char kLayout[] = "(batch, kv_num_heads, rows, head size)";
    ExpectType(past_value, {past_key.type});
    ExpectRank(past_key, 4, kLayout);
    past_rows_ = LengthOf(past_key, 2);
    ExpectShape(past_key, CacheShape(p, past_rows_, p.head_size), kLayout);
    ExpectShape(past_value, CacheShape(p, past_rows_, p.value_head_size), kLayout);
  }
  if (sliding && past_rows_ < p.mask.window) {
    Reject("with sliding_window_cache, past_key must have at least local_window_size (", p.mask.window,
           ") rows, but has ", past_rows_);
  }
  const bool evicts = sliding && p.lengths.total > past_rows_;
  if (!evicts && !p.lengths.queries && !IsEmpty(p)) CheckTotal(p, past_rows_);

  present_rows_ = sliding || p.key_length == 0 ? past_rows_ : Max(past_rows_, p.lengths.total);
  p.lengths.past_rows = past_rows_;
  p.lengths.sliding_rows = evicts ? past_rows_ : 0;
  // Queries need keys that the same call evicts, so attention runs on a longer copy.
  p.cache.rows = evicts ? past_rows_ + p.key_length : present_rows_;
}

void ContiguousCache::CheckRoom(const Call& call, const AttentionProblem& p) const {
  if (present_rows_ <= past_rows_) return;
  const size_t bytes = CacheBytes(p, present_rows_, p.head_size) + CacheBytes(p, present_rows_, p.value_head_size);
  ExpectRoom(call, bytes, "the cache", p.lengths.total);
}

void ContiguousCache::Run(Call& call, const AttentionProblem& p, const ProjectionBias& qkv_bias, bool has_present_key,
                          bool has_present_value) const {
  AttentionPlan plan;
  plan.problem = p;
  KvCache& cache = plan.problem.cache;
  const bool evicts = p.lengths.sliding_rows != 0;
  const bool keeps = has_present_key || has_present_value;
  const bool reads_inputs = !keeps && past_rows_ == 0 && p.key_length == cache.rows && KeepsKeys(p);
  cache.append = !IsEmpty(p) && p.key_length != 0 && !reads_inputs;

  const auto route = [&](const Tensor& past, int channels, int slot, bool has_present) {
    Route r;
    r.past = ViewOfCache(p, past.data, past_rows_, channels);
    if (has_present) {
      r.present = ViewOfCache(p, call.Output(slot, CacheShape(p, present_rows_, channels)), present_rows_, channels);
    }
    if (!cache.append) {
      r.working = r.past;
    } else if (has_present && !evicts) {
      r.working = r.present;
    } else {
      r.working = ViewOfCache(p, call.scratch().Allocate(CacheBytes(p, cache.rows, channels)), cache.rows, channels);
    }
    return r;
  };
  Route key = route(past_key_, p.head_size, 1, has_present_key);
  Route value = route(past_value_, p.value_head_size, 2, has_present_value);
  cache.key = key.working;
  cache.value = value.working;
  if (reads_inputs) UseInputsAsCache(plan.problem);

  if (cache.append) {
    const auto in_place = [&](const Route& r) { return past_rows_ != 0 && r.past.data == r.working.data; };
    if (in_place(key) != in_place(value)) {
      Reject("present_key and present_value must share their buffers with the past both or neither, but only ",
             in_place(key) ? "present_key" : "present_value", " does");
    }
    if (in_place(key) && present_rows_ != past_rows_) {
      Reject("total_sequence_length (", p.lengths.total, ") must be at most the ", past_rows_,
             " rows of past_key when present_key shares its buffer");
    }
    if (exact_total_ && !in_place(key) && p.lengths.total != past_rows_ + p.key_length) {
      Reject("total_sequence_length, which is the width of the model's attention mask, must be the ", past_rows_,
             " rows of past_key plus the ", p.key_length,
             " new tokens, unless past and present share a buffer, but is ", p.lengths.total);
    }
    const bool all_rows_are_new = past_rows_ == 0 && p.key_length == cache.rows && !p.lengths.queries;
    if (!in_place(key) && !all_rows_are_new) {
      plan.before = {CacheCopy::Kind::kPast, key.past, value.past, key.working, value.working, cache.rows};
    }
    if (evicts && keeps) {
      const auto target = [&](const Route& r, int channels) {
        if (r.present.data) return r.present;
        return ViewOfCache(p, call.scratch().Allocate(CacheBytes(p, present_rows_, channels)), present_rows_, channels);
      };
      plan.after = {CacheCopy::Kind::kSlide,          key.working,  value.working, target(key, p.head_size),
                    target(value, p.value_head_size), present_rows_};
    }
  } else {
    const auto keep = [&](const Route& r, int channels) {
      const size_t bytes = CacheBytes(p, past_rows_, channels);
      if (r.present.data && r.present.data != r.past.data && bytes) call.Copy(r.present.data, r.past.data, bytes);
    };
    keep(key, p.head_size);
    keep(value, p.value_head_size);
  }
  if (IsEmpty(p)) return;
  qkv_bias.Apply(call, plan.problem);
  call.Attend(plan);
}

}  // namespace oa
