// What the compiler decided about one graph, and why. Free of MLIR.
#pragma once

#include "compiler/Compiler.h"
#include "compiler/choose/Choice.h"

#include <map>
#include <vector>

namespace attnc {

/// One op, and the bytes that it moves if it reads each operand once.
struct Traffic {
  std::string op;
  std::vector<std::string> reads, writes; ///< names of tensors
  double bytes = 0;
  double lookups = 0; ///< of a row kernel, those that it makes for each column
};

/// The mask analysis's verdict on each tile of the first batch and head.
struct TileMap {
  static constexpr char kHidden = '.', kMixed = '+', kVisible = '#', kUnknown = '?';

  /// Of one row of tiles.
  struct Line {
    double visited = 0, masked = 0;
  };

  std::int64_t tileRows = 0, tileColumns = 0;
  std::int64_t hidden = 0, mixed = 0, visible = 0, unknown = 0;
  std::int64_t step = 1; ///< every so many tiles were judged, along each axis
  std::int64_t span = 1; ///< tiles along each side of a cell of the picture
  std::vector<std::string> picture;
  std::vector<Line> lines;            ///< each stands for `step` rows of tiles
  double keyShare = 1;                ///< of the columns of tiles, those that aren't all hidden
  std::vector<std::string> dependsOn; ///< tables and scalars that only a launch gives
  bool variesByHead = false;          ///< or by batch
  bool fillsRequests = false;         ///< each was taken to be as long as it can be
  bool startsAtFirstKey = true;       ///< so that a band may stop before the others

  [[nodiscard]] double visitedShare() const {
    return 1 - static_cast<double>(hidden) / (hidden + mixed + visible + unknown);
  }
};

/// A kernel that passes over the scores.
struct AttentionFacts {
  std::string name, rowsOf, columnsOf; ///< its results, and the tensors that it multiplies
  Problem problem;
  FixedFields fixed;
  Schedule schedule;
  std::vector<Candidate> candidates;
  std::int64_t batch = 0, heads = 0, rows = 0, columns = 0;
  int scoreOps = 0; ///< that each score goes through, beside the softmax
  TileMap tiles;
  double flops = 0, bytes = 0; ///< for the tiles that aren't hidden
  double cycles = 0;           ///< of the busiest SM, by the cost model
  double seconds = 0;          ///< predicted, with the kernels that serve this one
};

struct PassFacts {
  std::string name, summary, ir;
};

struct Explanation {
  std::map<std::string, std::int64_t> sizes; ///< of the symbols
  std::vector<std::string> assumed;          ///< the symbols with no hint
  std::vector<Traffic> unfused, fused;       ///< each is empty for IR that is past that stage
  std::vector<Traffic> rowKernels;           ///< of the fused ops, those that pass once over rows
  std::vector<AttentionFacts> attentions;
  std::vector<PassFacts> passes; ///< first the input
  double seconds = 0;            ///< predicted for all the fused ops
};

/// Takes IR of any stage. Throws Error as Program::lower does.
Explanation explain(std::string_view text, std::string_view fileName, const Gpu& gpu,
                    const std::string& schedule);

/// Only the fused ops and their time, which is much quicker. Takes IR up to Stage::Fused.
Explanation explainTime(Program program, const Gpu& gpu, const std::string& schedule);

} // namespace attnc
