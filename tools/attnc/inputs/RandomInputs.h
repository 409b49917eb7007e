// The inputs that `attnc run` makes up.
#pragma once

#include "tools/attnc/inputs/HostTensor.h"

namespace attnc::cli {

/// Whether the input is ALiBi's `slopes`, or a rotary embedding's `cos` or `sin`.
bool hasUsualValues(const Signature::Tensor& input);

/// The usual values where there are such. Otherwise floats are standard normal, booleans are true
/// half the time, and integers rise from 0 to 7 along the last axis: they serve as document ids,
/// lengths and block numbers alike. Codes times their `k_scales` or `v_scales` are about 1 in size.
HostTensor makeInput(const Signature& signature, const Signature::Tensor& input, const Shape& shape,
                     std::mt19937_64& random);

/// With any of a pool's slots, so that a list may repeat one.
void fillLists(HostTensor& lists, std::int64_t slots, std::mt19937_64& random);

} // namespace attnc::cli
