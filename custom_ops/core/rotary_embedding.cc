// RotaryEmbedding: its table, and the validation of a call into a rotary problem.
#include "core/attributes.h"
#include "core/rotation_inputs.h"

namespace oa {
namespace {

enum Input { kInput, kPositionIds, kCos, kSin, kKey, kAngles };
enum Output { kOutput, kKeyOutput };

// (batch, tokens, heads * head size) or (batch, heads, tokens, head size).
template <class Void>
TokenView<Void> ViewOf(Void* data, const Shape& shape, int head_size) {
  if (shape.rank == 3) return {data, shape[1] * shape[2], shape[2], head_size};
  return {data, shape[1] * shape[2] * shape[3], shape[3], shape[2] * shape[3]};
}

int CountHeads(const Tensor& tensor, int head_size) {
  if (tensor.shape.rank == 4) return LengthOf(tensor, 1);
  if (tensor.shape[2] % head_size != 0) {
    Reject("the last dimension of ", tensor.name, " (", tensor.shape[2], ") must be a multiple of the head size (",
           head_size, ")");
  }
  return LengthOf(tensor, 2) / head_size;
}

void CheckKey(const Tensor& key, const Tensor& input) {
  ExpectType(key, {input.type});
  ExpectRank(key, input.shape.rank, "like input");
  Shape shape = input.shape;
  const int heads_axis = shape.rank == 3 ? 2 : 1;
  shape.dims[heads_axis] = key.shape[heads_axis];
  ExpectShape(key, shape, "of input but for its heads");
}

class RotaryEmbedding final : public Operator {
 public:
  explicit RotaryEmbedding(const Node& node)
      : interleaved_(ReadFlag(node, "interleaved", false)),
        packed_batching_(ReadFlag(node, "is_packed_batching", false)),
        heads_(ReadInt(node, "num_heads", 0, 0, kMaxHeads)),
        width_(ReadInt(node, "rotary_embedding_dim", 0, 0, kMaxLength)),
        has_key_output_(node.HasOutput(kKeyOutput)) {
    if (width_ % 2 != 0) Reject("attribute rotary_embedding_dim must be even, but is ", width_);
    if (width_ && !heads_) Reject("attribute num_heads is required when rotary_embedding_dim is set (", width_, ")");
  }

  void Run(Call& call) const override {
    const Tensor input = call.Input(kInput), key = call.Input(kKey);
    if (input.shape.rank != 3 && input.shape.rank != 4) {
      Reject("input must have rank 3, (batch, tokens, hidden), or 4, (batch, heads, tokens, head size), but has shape ",
             input.shape);
    }
    if (key.given != has_key_output_) {
      Reject("key and key_output must be given both or neither, but ", key ? "key_output" : "key", " is absent");
    }
    if (key) CheckKey(key, input);

    RotaryProblem p;
    p.type = input.type;
    p.batch = LengthOf(input, 0);
    p.tokens = LengthOf(input, input.shape.rank - 2);
    const Tensor table = DescribeTables(p, call);
    DescribeWidths(p, input, table);
    const Tensor* operands[] = {&input, &key};
    const int count = key ? 2 : 1;
    for (int i = 0; i < count; ++i) p.operands[i].heads = CountHeads(*operands[i], p.head_size);
    for (int entry = 0; call.CanReadValues() && p.tokens && entry < p.batch; ++entry) {
      CheckRotaryRows(p.rotation, entry, 0, p.tokens);
    }

    int64_t elements = 0;
    for (int i = 0; i < count; ++i) {
      const Shape& shape = operands[i]->shape;
      p.operands[i].input = ViewOf<const void>(operands[i]->data, shape, p.head_size);
      p.operands[i].output = ViewOf(call.Output(i, shape), shape, p.head_size);
      elements += shape.Elements();
    }
    if (elements) call.Rotate(p);
  }

 private:
  // Returns the tensor whose last dimension gives the rotary width.
  Tensor DescribeTables(RotaryProblem& p, Call& call) const {
    const Tensor ids = call.Input(kPositionIds), cos = call.Input(kCos), sin = call.Input(kSin);
    Rotation& rotation = p.rotation;
    rotation.interleaved = interleaved_;
    if (const Tensor angles = call.Input(kAngles)) {
      for (const Tensor* other : {&ids, &cos, &sin}) {
        if (*other) Reject(other->name, " must be absent when angles is given, but has shape ", other->shape);
      }
      ExpectType(angles, {DataType::kFloat32});
      LookUpByToken(rotation, angles, p.batch, p.tokens);
      rotation.angles = angles.As<float>();
      return angles;
    }
    for (const Tensor* table : {&cos, &sin}) {
      Require(*table, "unless angles is given");
      ExpectType(*table, {p.type});
    }
    if (cos.shape.rank == 3) {
      if (ids) Reject("position_ids must be absent when cos_cache has a row for each token, shape ", cos.shape);
      LookUpByToken(rotation, cos, p.batch, p.tokens);
    } else {
      ExpectRank(cos, 2, "(positions, rotary width / 2)");
      DescribePositions(p, ids, cos.shape[0]);
    }
    ExpectShape(sin, cos.shape, "of cos_cache");
    rotation.cos = cos.data;
    rotation.sin = sin.data;
    return cos;
  }

  void DescribePositions(RotaryProblem& p, const Tensor& ids, int64_t rows) const {
    Require(ids, "when cos_cache has rank 2");
    if (p.tokens > rows && !packed_batching_) {
      Reject("cos_cache must have at least as many rows as input has tokens (", p.tokens,
             ") unless is_packed_batching is 1, but has ", rows);
    }
    p.rotation.rows = rows;
    if (ids.shape.rank != 0 && !(ids.shape == Shape{1})) return LookUpByIds(p.rotation, ids, p.batch, p.tokens);
    ExpectType(ids, {DataType::kInt64, DataType::kInt32});
    p.rotation.lookup = Rotation::Lookup::kStart;
    p.rotation.ids = {ids.data, ids.type};
  }

  void DescribeWidths(RotaryProblem& p, const Tensor& input, const Tensor& table) const {
    const int columns = LengthOf(table, table.shape.rank - 1);
    const int last = LengthOf(input, input.shape.rank - 1);
    if (input.shape.rank == 4) {
      p.head_size = last;
    } else if (heads_) {
      if (last % heads_ != 0) {
        Reject("the last dimension of input (", last, ") must be a multiple of num_heads (", heads_, ")");
      }
      p.head_size = last / heads_;
    } else {
      p.head_size = 2 * columns;
    }
    const int width = width_ ? width_ : p.head_size;
    if (width > p.head_size) {
      Reject("attribute rotary_embedding_dim must be at most the head size of input (", p.head_size, "), but is ",
             width);
    }
    if (width == 0 || width % 2 != 0) {
      Reject("the head size of input, with ", table.name, " of shape ", table.shape,
             ", must be positive and even unless rotary_embedding_dim is set, but is ", width);
    }
    // A table as wide as a full rotation needs serves a partial one with its first columns.
    if (columns != width / 2 && columns != p.head_size / 2) {
      Reject(table.name, " must be half as wide as the rotation of ", width, " channels, but has shape ", table.shape);
    }
    p.rotation.width = width;
    p.rotation.row_stride = columns;
  }

  bool interleaved_, packed_batching_;
  int heads_, width_;
  bool has_key_output_;
};

}  // namespace

const OperatorSchema& RotaryEmbeddingSchema() {
  using Kind = Slot::Kind;
  static const OperatorSchema schema = {
      "RotaryEmbedding",
      {{"input", Kind::kData, true}, {"position_ids"}, {"cos_cache"}, {"sin_cache"}, {"key"}, {"angles"}},
      {{"output", Kind::kData, true}, {"key_output", Kind::kData}},
      {"interleaved", "num_heads", "rotary_embedding_dim", "is_packed_batching", "scale"},
      /*quantised_cache=*/false,
      Create<RotaryEmbedding>};
  return schema;
}

}  // namespace oa
