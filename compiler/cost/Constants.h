// Every fitted constant of the model of time. Free of MLIR.
//
// `tools/bench.py fit` rewrites the numbers, from the timings that `tools/bench.py record` takes.
// It reads the struct as an array, so each member is a positive double. Cycles are of the GPU's
// nominal clock. "Weights" multiply the cycles that a unit of the SM takes at its peak.
#pragma once

namespace attnc {

struct Constants {
  // ---- These rank schedules, so a new value may change kernels ----------------------------------

  /// Hopper's forward loops.
  struct {
    /// Weights of the GEMMs' reads of shared memory, and of the loads that fill it.
    double reads = 0.27, fills = 0.08;
    /// A warpgroup's own chain of work: the softmax's weight, and cycles of latency.
    double chainSoftmax = 1.57, chainLatency = 345;
    /// With P V in parts: the softmax's further weight, and the share of P V that it hides.
    double partsSoftmax = 0.87, partsHidden = 0.94;
    /// Among warpgroups that ping-pong: the softmax's weight, and cycles for each hand-over.
    double softmax = 1.44, pingPong = 25;
    /// Cycles of waiting for loads, which the slots ahead divide.
    double ringWait = 184;
    /// Factors on an iteration: with one consumer, with under 64 keys, and with one stage.
    double oneConsumer = 0.85, shortBlock = 1.1, oneStage = 1.5;
    /// Cycles of a work item: always, and where it waits for its queries.
    double item = 585, queryWait = 140;
    /// Cycles to store a column of a band from registers, and to store one box by TMA.
    double storedColumn = 6, storedBox = 29;
    /// Loop::SharedP: the factor with one stage, and cycles of a work item.
    double sharedOneStage = 2, sharedItem = 5000;
  } forward;

  /// Hopper's backward loops.
  struct {
    /// Cycles of shared memory for each row's LSE and delta, and the weight of dQ's reads of dS.
    double statistics = 3, dqReads = 2.5;
    /// The softmax's weight in a warpgroup's own chain of work.
    double chainSoftmax = 3;
    /// Cycles of an iteration's barriers, and more for each part.
    double barriers = 200, part = 30;
    /// Factors with a dQ warpgroup: with one part, with two, and where a bias makes it spill.
    double dqOnePart = 0.9, dqTwoParts = 0.98, dqBiased = 1.13;
    /// Factors where registers are short, with under 64 rows, and with one stage.
    double spills = 1.1, shortBlock = 1.2, oneStage = 1.03;
    /// The share that a spare slot adds.
    double spareSlot = 0.002;
    /// Cycles of a work item: always, and where it waits for its keys.
    double item = 1500, keyWait = 600;
    /// Cycles to store a column from registers, and to store one box by TMA.
    double storedColumn = 10, storedBox = 400;
  } backward;

  /// Loop::DkDvSplit.
  struct {
    /// Weights of the GEMMs and of the softmax.
    double gemms = 0.66, softmax = 1.4;
    /// Cycles in which dK's warpgroup waits for P, and that a spare slot adds.
    double wait = 540, spareSlot = 4;
    /// Cycles of a work item: always, and where it waits for its keys.
    double item = 500, keyWait = 1500;
    /// Cycles to store a column from registers, and by TMA.
    double storedColumn = 3, boxedColumn = 4;
  } split;

  /// The gradients that dK's kernel leaves to others.
  struct {
    /// Weights of their GEMMs, in each family.
    double hopper = 1.25, ampere = 2;
    /// Where dQ is fused: cycles to clear, add to and convert one of its sums.
    double dqSum = 0.68;
    /// The factor on those where heads are summed, whose items are too long to share the L2 cache.
    double dqSumOfGroup = 1.7;
  } unfused;

  /// The Ampere family's loop.
  struct {
    /// Weights of the reads of shared memory, of the loads that fill it, and of the softmax.
    double reads = 0.33, fills = 0.06, softmax = 1.2;
    /// With dQ fused: the weight of its GEMM with its reads, and cycles to add one of its sums.
    double dq = 1.3, dqSum = 0.2;
    /// The factor on the softmax there, which also makes dS and passes it on.
    double dqSoftmax = 2;
    /// Scores and outputs that a textbook softmax rescales in a cycle.
    double rescaled = 100;
    /// Cycles of an iteration's barriers.
    double barriers = 445;
    /// CTAs that share an SM fill each other's gaps, by this power of their number.
    double drift = 0.67;
    /// Cycles of a work item, and the elements of its queries and outputs that move in a cycle.
    double item = 3500, moved = 32;
  } ampere;

  /// The same loop where it is memory-bound.
  struct {
    /// Cycles of a load's latency, and of an iteration's barriers.
    double latency = 1500, barriers = 600;
    /// Blocks in flight ahead, where the warps can't hold a whole one's codes.
    double partlyAhead = 0.25;
    /// Weights of one warp's GEMMs: of 16-bit keys, and of codes.
    double gemms = 4, codedGemms = 12;
    /// The share that each resident CTA adds, and the factor with under four busy warps.
    double resident = 0.01, fewWarps = 1.05;
  } memoryBound;

  // ---- These change no choice -------------------------------------------------------------------

  /// Factors on the cycles above that all the candidates for one problem share.
  struct {
    /// Hopper's forward loops: usually, for Loop::SharedP, and further with e4m3 and INT8.
    double forward = 0.75, sharedP = 0.526, fp8 = 1.59, int8 = 1.6;
    /// Hopper's backward loops: usually, and further with a bias.
    double backward = 0.448, biased = 1.24;
    /// The share that each op on a score adds in either, at head size 64.
    double forwardOp = 0.0664, backwardOp = 0.00348;
    /// The Ampere family: usually, and where it is memory-bound.
    double ampere = 1.06, memoryBound = 0.787;
  } scale;

  /// Tiles that the mask cuts, on Hopper.
  struct {
    /// Cycles for each score: against one bound, against more, and in a backward pass.
    double oneBound = 0.0364, twoBounds = 0.0601, backward = 0.00856;
    /// Rows that see nothing in their first block do this share of a later one again.
    double redone = 0.128;
  } mask;

  struct {
    /// Cycles of the L2 cache, while all SMs load, for each line of 128 bytes that a row touches.
    double line = 1.94;
    /// Factors on those for rows that start within a sector, and for gathered ones.
    double unaligned = 1.75, gathered = 1.64;
    /// Cycles of an SM to widen a code of a cache in registers, and to convert one as it arrives.
    double widenedCode = 0.0476, convertedCode = 0.0559;
    /// Of the peak bandwidth, what gathered pages reach, and row kernels.
    double pagesShare = 0.906, rowsShare = 1.05;
    /// The share of the first wave's tiles that moves before or after all the GEMMs.
    double exposed = 0.322;
    /// How sharply the time turns from the SMs' to the memory's: usually, and in decoding.
    double sharpness = 1.85, decodingSharpness = 3.12;
    /// Bytes for each f32 sum of a fused dQ: to add to it, and to clear and convert it.
    double addedSum = 2.12, clearedSum = 25.6;
    /// Bytes to store and merge each output of a KV split.
    double mergedOutput = 9.64;
  } memory;

  /// Hopper's clock sags with the power that GEMMs draw, by this share of their time at the peak.
  struct {
    double forward = 0.27, backward = 0.669;
  } sag;

  struct {
    /// Microseconds that a kernel adds to a stream, whatever its work: an attention, and another.
    double attention = 4.82, helper = 3.88;
    /// Microseconds to set up a tile scheduler's counter, and to list the work items.
    double counter = 0.971, workList = 6.72;
    /// Microseconds to start a wave of memory-bound CTAs, and to merge each KV split of a row.
    double wave = 0.859, mergedSplit = 0.0282;
    /// Cycles of an SM for each look-up in a row kernel.
    double lookup = 0.135;
  } launch;
};

} // namespace attnc
