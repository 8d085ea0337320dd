// A task's query rows: where they lie, which keys they see, and what is done to them before the first product.
#include "cpu/kernels/job.h"

namespace oa::cpu::OA_ISA {
namespace {

// Rows [first, end) of a panel.
Reach DescribePanel(Job& job, int first, int end) {
  const Workspace& memory = job.memory;
  const int entry = job.task.tile.entry;
  if (!job.task.tile.decode) {
    const Reach all = ReachOfQueries(job.p, job.sequence, entry, memory.rows.query[first], memory.rows.query[end - 1]);
    if (!all.HasGaps()) {
      for (int row = first; row < end; row += kLanes) {
        Store(memory.begin + row, Ints{} + all.some.begin);
        Store(memory.end + row, Ints{} + all.some.end);
      }
      return all;
    }
  }
  Reach all{};
  for (int row = first; row < end; ++row) {
    const Reach reach = ReachOf(job.p, job.sequence, entry, memory.rows.query[row]);
    memory.begin[row] = reach.some.begin;
    memory.end[row] = reach.some.end;
    all = row > first ? Combine(all, reach) : reach;
    job.has_gaps |= reach.HasGaps();
  }
  return all;
}

}  // namespace

void ListRows(const AttentionProblem& p, const QueryTile& tile, const Sequence& sequence, const RowList& list) {
  const int rows = tile.rows * tile.kv_heads, padded = PadToLanes(rows);
  int *query = list.query, *head = list.head;
  if (tile.members == 1 && tile.kv_heads == 1) {
    for (int row = 0; row < rows; row += kLanes) {
      Store(query + row, LaneNumbers() + (tile.first_query + row));
      Store(head + row, Ints{} + (tile.kv_head * p.group() + tile.member));
    }
  } else {
    const QueryTile copy = tile;
    for (int kv_head = copy.kv_head, row = 0; row < rows; ++kv_head) {
      const int first_head = kv_head * p.group() + copy.member;
      for (int i = 0, token = copy.first_query, member = copy.skipped; i < copy.rows; ++i, ++row) {
        query[row] = token;
        head[row] = first_head + member * copy.member_step;
        if (++member == copy.members) member = 0, ++token;
      }
    }
  }
  for (int row = rows; row < padded; ++row) query[row] = query[rows - 1], head[row] = head[rows - 1];

  const auto locate = [&](const auto& view, auto* to) OA_INLINE_LAMBDA {
    using Offsets = int64_t __attribute__((vector_size(4 * kLanes)));
    using FewInts = int32_t __attribute__((vector_size(2 * kLanes)));
    const auto first =
        reinterpret_cast<int64_t>(ElementAt(view.data, p.type, view.Offset(tile.entry, sequence.first_token, 0)));
    const int64_t token_bytes = RowBytes(p.type, view.token_stride), head_bytes = RowBytes(p.type, view.head_stride);
    for (int row = 0; row < padded; row += kLanes / 2) {
      Store(to + row, first + __builtin_convertvector(Load<FewInts>(query + row), Offsets) * token_bytes +
                          __builtin_convertvector(Load<FewInts>(head + row), Offsets) * head_bytes);
    }
  };
  locate(p.query, list.input);
  locate(p.output, list.output);
}

void DescribeRows(Job& job) {
  const Workspace& memory = job.memory;
  const int rows = PadToLanes(job.rows);
  ListRows(job.p, job.task.tile, job.sequence, memory.rows);
  for (int row = 0; row < rows; row += kNarrowPanelRows) {
    const Reach reach = memory.panel_reaches[row / kNarrowPanelRows] =
        DescribePanel(job, row, Min(row + kNarrowPanelRows, rows));
    job.reach = row ? Combine(job.reach, reach) : reach;
  }
  for (int row = 0; job.p.scoring.bias.data && row < rows; ++row) {
    memory.bias_rows[row] =
        FindBiasRow(job.p, job.sequence, job.task.tile.entry, memory.rows.head[row], memory.rows.query[row]);
  }
}

bool ChangesQueries(const AttentionProblem& p) {
  return p.query_norm.weight || p.rotation.width || p.cache.key_scale.data;
}

void PrepareQueries(const Job& job, int first_row, int rows) {
  const AttentionProblem& p = job.p;
  const RowList& list = job.memory.rows;
  Turn turn(p.rotation, p.type);
  float* to = job.memory.queries;
  for (int row = first_row; row < first_row + rows; ++row, to += job.query_stride()) {
    const int query = list.query[row], token = job.sequence.first_token + query;
    if (p.rotation.width) turn.Select(p.rotation.Row(job.task.tile.entry, token, job.sequence.query_position + query));
    PrepareHead(p, list.input[row], p.query_norm, turn, to);
    if (p.query_bias) AddRow(p.type, Advance(p.query_bias, p.type, list.head[row] * p.head_size), p.head_size, to);
    if (p.cache.key_scale.data) {
      ApplyScales(p.cache.type, p.cache.key_scale, job.KvHead(Min(row, job.rows - 1)), p.head_size, to);
    }
  }
}

}  // namespace oa::cpu::OA_ISA
