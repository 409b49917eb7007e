// The one description of a plan's fields. A bundle stores them by name, as JSON, and the disk cache
// by position, as bytes.
//
// Bundles outlive this release. A field that Plan gains gets a new name here, and a default under
// which the old plans launch as they did. The structured bindings stop compiling until it has one.
#pragma once

#include "compiler/Plan.h"

namespace attnc {

struct PlanFields {
  static void fields(Expression::Term& term, const auto& visit) {
    auto& [op, value] = term;
    visit("op", op), visit("value", value);
  }
  static void fields(Expression& expression, const auto& visit) {
    auto& [terms] = expression;
    visit("terms", terms);
  }
  static void fields(Extent& extent, const auto& visit) {
    auto& [factor, symbol] = extent;
    visit("factor", factor), visit("symbol", symbol);
  }
  static void fields(Signature::Symbol& symbol, const auto& visit) {
    auto& [name, hint] = symbol;
    visit("name", name), visit("hint", hint);
  }
  static void fields(Signature::Tensor& tensor, const auto& visit) {
    auto& [name, type, shape, isOutput, isUpdated] = tensor;
    visit("name", name), visit("type", type), visit("shape", shape);
    visit("output", isOutput), visit("updated", isUpdated);
  }
  static void fields(Signature::Scalar& scalar, const auto& visit) {
    auto& [name, type, defaultValue, positive] = scalar;
    visit("name", name), visit("type", type), visit("default", defaultValue);
    visit("positive", positive);
  }
  static void fields(Signature& signature, const auto& visit) {
    auto& [name, symbols, tensors, scalars, conditions] = signature;
    visit("name", name), visit("symbols", symbols), visit("tensors", tensors);
    visit("scalars", scalars), visit("conditions", conditions);
  }
  static void fields(Parameter& parameter, const auto& visit) {
    auto& [kind, name, value, tensor, boxRows, offset] = parameter;
    visit("kind", kind), visit("name", name), visit("value", value), visit("tensor", tensor);
    visit("box_rows", boxRows), visit("offset", offset);
  }
  static void fields(Step& step, const auto& visit) {
    auto& [kernel, grid, threads, sharedBytes, isDependentLaunch, overlaps, listsWork, parameters] =
        step;
    visit("kernel", kernel), visit("grid", grid), visit("threads", threads);
    visit("shared_bytes", sharedBytes), visit("launches_early", isDependentLaunch);
    visit("overlaps", overlaps), visit("lists_work", listsWork), visit("parameters", parameters);
  }
  static void fields(Staging& staging, const auto& visit) {
    auto& [tensor, kernel] = staging;
    visit("tensor", tensor), visit("kernel", kernel);
  }
  static void fields(Temporary& temporary, const auto& visit) {
    auto& [type, sizes] = temporary;
    visit("type", type), visit("sizes", sizes);
  }
  static void fields(Plan& plan, const auto& visit) {
    auto& [signature, steps, stagings, temporaries, workspaceBytes] = plan;
    visit("signature", signature), visit("steps", steps), visit("stagings", stagings);
    visit("temporaries", temporaries), visit("workspace_bytes", workspaceBytes);
  }
};

} // namespace attnc
