#include "core/operator.h"

#include <algorithm>
#include <string_view>

namespace oa {
namespace {

// Attributes of ONNX's Attention and of com.microsoft's other attention operators. A node's attributes cannot be
// listed through ONNX Runtime's interface, only asked for by name.
constexpr const char* kForeignAttributes[] = {"q_num_heads", "softmax_precision", "unidirectional",
                                              "qk_matmul_output_mode", "mask_filter_value"};

void RejectIfForeign(const OperatorSchema& schema, const Node& node, std::string_view attribute) {
  if (std::count(schema.attributes.begin(), schema.attributes.end(), attribute)) return;
  if (node.HasAttribute(attribute.data())) {
    Reject("attribute ", attribute.data(), " is not supported by ", schema.name, "; remove it");
  }
}

}  // namespace

const std::vector<const OperatorSchema*>& AllSchemas() {
  static const std::vector<const OperatorSchema*> schemas = {&RotaryEmbeddingSchema(), &GroupQueryAttentionSchema(),
                                                             &SparseAttentionSchema(), &PagedAttentionSchema(),
                                                             &VarlenAttentionSchema(), &AddNormSchema(),
                                                             &BiasActivationSchema()};
  return schemas;
}

std::unique_ptr<Operator> CreateOperator(const OperatorSchema& schema, const Node& node) {
  for (const char* attribute : kForeignAttributes) RejectIfForeign(schema, node, attribute);
  for (const OperatorSchema* other : AllSchemas()) {
    for (const char* attribute : other->attributes) RejectIfForeign(schema, node, attribute);
  }
  return schema.create(node);
}

}  // namespace oa
