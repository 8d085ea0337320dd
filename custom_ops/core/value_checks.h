// Checks the values inside a problem's inputs, where the host can read them.
#pragma once

#include "core/attention.h"

namespace oa {

// `lengths_name` is the input behind Lengths::keys.
void CheckValues(const AttentionProblem& p, const char* lengths_name);

}  // namespace oa
