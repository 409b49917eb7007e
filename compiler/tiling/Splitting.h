// What an attention tells the tile scheduler of each batch's keys.
#pragma once

#include "compiler/choose/Schedule.h"
#include "compiler/tiling/KeyChunks.h"
#include "compiler/tiling/WorkList.h"

namespace attnc {

/// `b` stands before the kernel, and is the builder in which the scheduler's regions are written.
Splitting splittingOf(Builder& b, attn::AttentionOp op, const Schedule& schedule, const Gpu& gpu,
                      std::optional<KeyChunks> chunks);

} // namespace attnc
