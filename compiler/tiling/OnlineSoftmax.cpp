// The softmax of a row, a block of keys at a time. With m the row's largest score so far, and c the
// scale in base 2:
//
//     p = exp2((s - m) c + lift)     total += sum(p)     output += p V
//
// When m rises, total and output shrink by exp2((m_old - m_new) c). The weight of m is a power of
// two, so it is the one weight that P V takes without rounding: in a peaked row, that is most of
// the accuracy. The lift is 0 but for weights in e4m3, whose range is too short for a fixed one.
#include "compiler/tiling/Recurrence.h"
#include "compiler/tiling/Reserve.h"

#include <cfloat>
#include <cmath>

using namespace mlir;

namespace attnc {
namespace {

// exp2(fma(s, c, -m c)) saves an instruction, but m c is rounded. Past this, that error matters.
constexpr float kHugeShift = 0x1p16F;

/// The blocks that seek the maximum after one that had to be redone, since more like it may follow.
constexpr int kWaryBlocks = 8;

/// The log2 of the largest power of two in e4m3.
constexpr float kHighestLift = 8;

/// The log2 of a rise in the maximum, after which the accumulator is too large for what follows.
constexpr float kLeap = 3;

/// With no partial sum of a block above this, every weight fits its type, and the output has room
/// in f32.
float sumLimit(Type weightType) {
  return attn::isByte(weightType) ? 448 : weightType.isF16() ? 0x1p15F : 0x1p32F;
}

/// What the loop carries. A schedule that has no use for a member leaves it null.
struct State {
  Value maximum, total;
  Value blocks;   ///< so far
  Value lazyFrom; ///< the count of blocks from which the maximum isn't sought
  Value lift;
  Reserve reserve;

  std::array<Value*, 8> members() {
    return {&maximum, &total,         &blocks,       &lazyFrom,
            &lift,    &reserve.worth, &reserve.last, &reserve.due};
  }
};

/// How a block is weighed, and how what came before it changes with that.
struct Footing {
  Value maximum, lift;
  Value factor; ///< for the total and the output
  Value moves;  ///< whether any factor isn't 1
  Value leaps;  ///< whether any maximum rose by kLeap

  std::array<Value*, 5> members() { return {&maximum, &lift, &factor, &moves, &leaps}; }
};

/// The members that aren't null, and then `others`.
template <typename Group> Values flatten(Group group, ValueRange others = {}) {
  Values all;
  for (const Value* member : group.members())
    if (*member) all.push_back(*member);
  llvm::append_range(all, others);
  return all;
}

/// Gives the others.
template <typename Group> Values unflatten(Group& group, ValueRange all) {
  for (Value* member : group.members())
    if (*member) *member = all.front(), all = all.drop_front();
  return all;
}

class OnlineSoftmax : public Recurrence {
public:
  OnlineSoftmax(Builder& b, const Schedule& schedule, Type weightType, Value scale, Value log2Scale,
                bool rowByRow)
      : Recurrence(b, schedule), weightType_(weightType), scale_(scale), log2Scale_(log2Scale),
        rowByRow_(rowByRow), isLazy_(schedule.lazyMaximum != 0 && !rowByRow),
        lifts_(attn::isByte(weightType)) {}

  // The maximum has a finite floor, so that a hidden score less the maximum is never NaN. Sums
  // start from -0, which, unlike 0, can be dropped from an addition.
  Values start() override {
    state_ = {fill("maximum", -FLT_MAX, 1), fill("total", -0.0F, tile::kPartialSums)};
    if (isLazy_ || lifts_) state_.blocks = b_.i32(0);
    if (isLazy_) state_.lazyFrom = b_.i32(lifts_ ? 2 : 1); // the first block's lift doesn't last
    if (lifts_) {
      state_.lift = fill("lift", 0, 1);
      state_.reserve = {fill("worth", 0, 1), b_.i32(0), b_.i32(-1)};
    }
    return flatten(state_);
  }

  Values advance(Values& state, Value& output, Value scores, const Round& round) override {
    unflatten(state_, state);
    Values weights =
        isLazy_ ? advanceLazily(output, scores, round) : advanceEagerly(output, scores);
    if (state_.blocks) state_.blocks = setName(b_.add(state_.blocks, 1), "blocks");
    state = flatten(state_);
    return weights;
  }

  Value complete(ValueRange state, Value output) override {
    unflatten(state_, state);
    return lifts_ ? state_.reserve.restore(b_, output) : output;
  }

  Ending finish(ValueRange state) override {
    unflatten(state_, state);
    const Value total = b_.make<tile::RowSumOp>("rowTotal", state_.total);
    auto inverse = [&](ValueRange x) {
      const Value none = b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OEQ, x[0], b_.f32(0));
      return b_.select(none, b_.f32(0), over(b_.f32(1), x[0]));
    };
    auto lse = [&](ValueRange x) {
      return b_.fold<math::FmaOp>(x[0], scale_, b_.fold<math::LogOp>(x[1]));
    };
    const Value plain = unlifted(total);
    return {rows("inverse", total, inverse), rows("logSum", {state_.maximum, plain}, lse),
            rows("shift", state_.maximum, [&](ValueRange x) { return product(x[0], scale_); }),
            plain};
  }

private:
  // ---- Scalars ----

  Value minus(Value x, Value y) { return b_.fold<arith::SubFOp>(x, y); }
  Value product(Value x, Value y) { return b_.fold<arith::MulFOp>(x, y); }
  Value over(Value x, Value y) { return b_.fold<arith::DivFOp>(x, y, arith::FastMathFlags::arcp); }
  Value exceeds(Value x, Value limit) {
    return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::OGT, x, limit);
  }
  Value isHuge(Value shift) { return exceeds(b_.fold<math::AbsFOp>(shift), b_.f32(kHugeShift)); }
  /// (x - y) c
  Value gap(Value x, Value y) { return product(minus(x, y), log2Scale_); }
  /// With this block's.
  Value keysSoFar() {
    return b_.fold<arith::SIToFPOp>(b_.getF32Type(),
                                    b_.mul(b_.add(state_.blocks, 1), schedule_.blockN));
  }

  // ---- Tiles ----

  /// A map, less any input that is null.
  Value rows(StringRef name, ArrayRef<Value> inputs, Builder::ElementFunction body) {
    return b_.map(name, llvm::filter_to_vector(inputs, [](Value x) { return x != nullptr; }), body)
        .getResult();
  }
  Value anyRow(StringRef name, ArrayRef<Value> inputs, Builder::ElementFunction test) {
    return b_.make<tile::AnyOp>(name, rows("flags", inputs, test));
  }

  Value unlifted(Value total) {
    if (!lifts_) return total;
    return rows("plainTotal", {total, state_.lift}, [&](ValueRange x) {
      return product(x[0], b_.fold<math::Exp2Op>(b_.fold<arith::NegFOp>(x[1])));
    });
  }

  /// The lift at which the row's mean weight is 1 or a little more, if the block's `largest` score
  /// then fits. Weights that e4m3 rounds to zero are a negligible share of such a row, however long
  /// it is and however far one key outweighs the rest.
  Value liftFor(Value maximum, Value largest) {
    const Value total = unlifted(b_.make<tile::RowSumOp>("rowTotal", state_.total));
    const Value keys = keysSoFar();
    return rows("lift", {state_.maximum, total, maximum, largest}, [&](ValueRange x) {
      const Value known = b_.fold<arith::MaxNumFOp>(
          product(x[1], b_.fold<math::Exp2Op>(gap(x[0], x[2]))), b_.f32(1));
      const Value wanted = b_.fold<math::Log2Op>(over(product(keys, b_.f32(2)), known));
      const Value room = b_.fold<arith::AddFOp>(gap(x[2], x[3]), b_.f32(kHighestLift));
      return b_.fold<math::FloorOp>(b_.fold<arith::MinNumFOp>(wanted, room));
    });
  }

  /// Takes a block's scores into the maximum.
  Footing seek(Value scores) {
    const Value largest = b_.make<tile::RowMaxOp>("largest", scores);
    Footing next{combine<arith::MaxNumFOp>("maximum", state_.maximum, largest)};
    if (lifts_) {
      next.lift = liftFor(next.maximum, largest);
      next.leaps = anyRow("leaps", {next.maximum, state_.maximum},
                          [&](ValueRange x) { return exceeds(gap(x[0], x[1]), b_.f32(kLeap)); });
    }
    next.factor =
        rows("shrink", {state_.maximum, next.maximum, next.lift, state_.lift}, [&](ValueRange x) {
          const Value fall = gap(x[0], x[1]);
          return b_.fold<math::Exp2Op>(lifts_ ? b_.fold<arith::AddFOp>(fall, minus(x[2], x[3]))
                                              : fall);
        });
    if (isLazy_)
      next.moves = anyRow("moves", next.factor, [&](ValueRange x) {
        return b_.fold<arith::CmpFOp>(arith::CmpFPredicate::UNE, x[0], b_.f32(1));
      });
    return next;
  }

  /// m c - lift
  Value shiftOf(const Footing& footing) {
    return rows("shift", {footing.maximum, footing.lift}, [&](ValueRange x) {
      return lifts_ ? b_.fold<math::FmaOp>(x[0], log2Scale_, b_.fold<arith::NegFOp>(x[1]))
                    : product(x[0], log2Scale_);
    });
  }

  /// The scores and their shift; or, where that is huge, both less m.
  Values scoresAndShift(Value scores, const Footing& footing) {
    auto subtracted = [&] {
      return Values{combine<arith::SubFOp>("scores", scores, footing.maximum),
                    lifts_ ? shiftOf({fill("zero", 0, 1), footing.lift}) : fill("shift", 0, 1)};
    };
    if (rowByRow_) return subtracted();
    const Value shift = shiftOf(footing);
    return b_.branch(anyRow("anyHuge", shift, [&](ValueRange x) { return isHuge(x[0]); }),
                     {scores, shift}, subtracted);
  }

  Values weighShifted(Value scores, Value shift, Value sums) {
    return weigh(scores, shift, sums, weightType_, [&](ValueRange x) {
      return b_.fold<math::Exp2Op>(
          b_.fold<math::FmaOp>(x[0], log2Scale_, b_.fold<arith::NegFOp>(x[1])));
    });
  }

  /// Of the output and the reserve's worth, those that there are.
  Values shrinking(Value output) const {
    return llvm::filter_to_vector(Values{output, state_.reserve.worth},
                                  [](Value x) { return x != nullptr; });
  }
  Values shrunk(ValueRange tiles, Value factor) {
    return llvm::map_to_vector(
        tiles, [&](Value tile) { return combine<arith::MulFOp>(nameOf(tile), tile, factor); });
  }

  /// Moves on to `footing`, at which `tiles` are what `shrinking` has become. Gives the output.
  Value adopt(const Footing& footing, ValueRange tiles, Value isFirst) {
    state_.maximum = footing.maximum;
    state_.lift = footing.lift;
    if (!lifts_) return tiles.empty() ? Value() : tiles[0];
    state_.reserve.worth = tiles[1];
    const Value isDue = b_.both(b_.equal(state_.blocks, state_.reserve.due), b_.negate(isFirst));
    const Value output = unflatten(state_, b_.branch(isDue, flatten(state_, tiles[0]), [&] {
      const Value total = b_.make<tile::RowSumOp>("rowTotal", state_.total);
      State next = state_;
      const Value rest = next.reserve.fill(b_, schedule_, tiles[0], total, state_.blocks);
      if (isLazy_) next.lazyFrom = b_.max(state_.lazyFrom, seekIfFaint(total));
      return flatten(next, rest);
    }))[0];
    state_.reserve.due = b_.select(footing.leaps, b_.add(state_.blocks, 1), state_.reserve.due);
    return output;
  }

  /// A `lazyFrom` that has the next block lift any row whose mean weight has sunk below a quarter.
  Value seekIfFaint(Value total) {
    const Value least = product(keysSoFar(), b_.f32(0.25F));
    const Value faint = anyRow("anyFaint", total, [&](ValueRange x) {
      return b_.both(exceeds(least, x[0]), exceeds(x[0], b_.f32(0)));
    });
    return b_.select(faint, b_.add(state_.blocks, 2), b_.i32(0));
  }

  Values advanceEagerly(Value& output, Value scores) {
    const Footing footing = seek(scores);
    const Values shifted = scoresAndShift(scores, footing);
    Values weights = weighShifted(shifted[0], shifted[1], shrunk(state_.total, footing.factor)[0]);
    state_.total = weights.pop_back_val();
    output = adopt(footing, shrunk(shrinking(output), footing.factor), b_.boolean(false));
    return weights;
  }

  /// Whether a block's partial `sums` may hide a weight that overflows, or a new maximum that
  /// matters. After n keys of mean weight w, all rounding errors add up to about that of one weight
  /// of sqrt(n) w, so a few times as much is let pass, on top of twice what a sum usually has.
  Value needsMaximum(Value sums, Value shift, const Round& round) {
    const float slack = (lifts_ ? 8.0F : 12.0F) / std::sqrt(static_cast<float>(schedule_.blockN));
    const Value whole = b_.add(state_.blocks, -round.cutBlocks);
    const Value root = b_.fold<math::RsqrtOp>(b_.fold<arith::SIToFPOp>(b_.getF32Type(), whole));
    const Value share =
        setName(product(root, b_.fold<math::FmaOp>(root, b_.f32(2), b_.f32(slack))), "share");
    return anyRow("anyUnsafe", {sums, state_.total, shift, state_.lift}, [&](ValueRange x) {
      const Value ofMaximum = lifts_ ? b_.fold<math::Exp2Op>(x[3]) : b_.f32(1);
      const Value limit =
          b_.fold<arith::MinNumFOp>(b_.fold<arith::MaxNumFOp>(product(x[1], share), ofMaximum),
                                    b_.f32(sumLimit(weightType_)));
      return b_.either(exceeds(x[0], limit), isHuge(x[2]));
    });
  }

  // The first blocks seek the maximum. The others use it as it stands, and test the sums that they
  // need anyway. If one is too large, the block is redone from its scores, and the next few seek.
  // With two parts, the output is still in flight where a block seeks, so it shrinks later.
  Values advanceLazily(Value& output, Value scores, const Round& round) {
    const Value no = b_.boolean(false), isLater = b_.negate(round.isFirst);
    const Value lazyFrom = b_.max(state_.lazyFrom, b_.i32(round.cutBlocks + 1));
    const Value seeks =
        setName(b_.either(round.isFirst, b_.less(state_.blocks, lazyFrom)), "seeks");
    const bool defers = schedule_.parts > 1;
    Footing footing{state_.maximum, state_.lift, fill("shrink", 1, 1), no, lifts_ ? no : Value()};
    Values earlier = shrinking(output);
    earlier.push_back(state_.total);

    Values tiles{scores, shiftOf(footing)};
    if (!defers) tiles.append(earlier);
    tiles = unflatten(footing, b_.branch(seeks, flatten(footing, tiles), [&] {
      const Footing next = seek(scores);
      Values own = scoresAndShift(scores, next);
      if (!defers)
        own.append(b_.branch(b_.both(next.moves, isLater), earlier,
                             [&] { return shrunk(earlier, next.factor); }));
      return flatten(next, own);
    }));
    scores = tiles[0];
    state_.maximum = footing.maximum, state_.lift = footing.lift;
    if (!defers) earlier = ValueRange(tiles).drop_front(2), footing.moves = no;

    const Value noSums = fill("sums", -0.0F, tile::kPartialSums);
    Values weights = weighShifted(scores, tiles[1], noSums);
    state_.total = earlier.back();
    const Value redo =
        setName(b_.both(needsMaximum(weights.back(), tiles[1], round), b_.negate(seeks)), "redo");
    const Value changes = setName(b_.both(b_.either(redo, footing.moves), isLater), "changes");
    tiles = weights;
    tiles.append(earlier);
    tiles = unflatten(footing, b_.branch(changes, flatten(footing, tiles), [&] {
      Footing next = footing;
      Values own =
          unflatten(next, b_.branch(defers ? redo : b_.boolean(true), flatten(next, weights),
                                    [&] { return weighAnew(scores, noSums); }));
      own.append(shrunk(earlier, next.factor));
      return flatten(next, own);
    }));
    weights = ValueRange(tiles).take_front(weights.size());
    earlier = ValueRange(tiles).take_back(earlier.size());

    state_.total = combine<arith::AddFOp>("total", earlier.pop_back_val(), weights.pop_back_val());
    state_.lazyFrom = b_.select(redo, b_.add(state_.blocks, 1 + kWaryBlocks), state_.lazyFrom);
    output = adopt(footing, earlier, round.isFirst);
    return weights;
  }

  /// A new footing, and the block's parts and sums at that.
  Values weighAnew(Value scores, Value noSums) {
    const Footing next = seek(scores);
    Values own{next.maximum};
    if (lifts_) own.push_back(next.lift);
    return flatten(next, weigh(scores, own, noSums, weightType_, [&](ValueRange x) {
                     return b_.fold<math::Exp2Op>(
                         lifts_ ? b_.fold<math::FmaOp>(minus(x[0], x[1]), log2Scale_, x[2])
                                : gap(x[0], x[1]));
                   }));
  }

  Type weightType_;
  Value scale_, log2Scale_;
  bool rowByRow_, isLazy_, lifts_;
  State state_; ///< at the point being built
};

} // namespace

std::unique_ptr<Recurrence> onlineSoftmax(Builder& b, const Schedule& schedule, Type weightType,
                                          Value scale, Value log2Scale, bool rowByRow) {
  return std::make_unique<OnlineSoftmax>(b, schedule, weightType, scale, log2Scale, rowByRow);
}

} // namespace attnc
