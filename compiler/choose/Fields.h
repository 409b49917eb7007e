// A schedule as text, and the fields that a user fixes. Free of MLIR.
#pragma once

#include "compiler/choose/Schedule.h"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

namespace attnc {

struct ScheduleField {
  std::string_view name;
  int (*get)(const Schedule&);
  void (*set)(Schedule&, int);
  int least, most, step;
  bool isOptional = false;                 ///< a complete schedule may leave it out
  std::span<const std::string_view> words; ///< of an enum's values

  /// As `name=value` spells the value.
  [[nodiscard]] std::string spell(int value) const;
};

template <auto Member> using FieldType = std::remove_cvref_t<decltype(Schedule().*Member)>;
template <auto Member> int getField(const Schedule& s) { return static_cast<int>(s.*Member); }

/// In the order of the text.
std::span<const ScheduleField> scheduleFields();

template <auto Member> const ScheduleField& fieldOf() {
  return *std::ranges::find(scheduleFields(), &getField<Member>, &ScheduleField::get);
}

/// For some of a schedule's fields, the values that it may have.
class FixedFields {
public:
  /// Adds `name=value|value,...`; a later entry replaces an earlier one. Throws Error.
  void parse(std::string_view text);
  void fix(const ScheduleField& field, int value) { values_[indexOf(field)] = {value}; }

  /// None for a field that is free.
  [[nodiscard]] const std::vector<int>& values(const ScheduleField& field) const {
    return values_[indexOf(field)];
  }
  [[nodiscard]] bool allows(const ScheduleField& field, int value) const {
    return values(field).empty() || std::ranges::count(values(field), value) != 0;
  }
  template <auto Member> [[nodiscard]] bool has() const {
    return !values(fieldOf<Member>()).empty();
  }
  template <auto Member> [[nodiscard]] bool allows(FieldType<Member> value) const {
    return allows(fieldOf<Member>(), static_cast<int>(value));
  }
  /// Whether the family's bands and name are both allowed.
  [[nodiscard]] bool allowsHopper() const {
    return allows<&Schedule::family>(Family::Hopper) && allows<&Schedule::bandRows>(64);
  }

  /// `name=value|value`.
  [[nodiscard]] std::string entryOf(const ScheduleField& field) const;
  /// Whether all but optional fields are fixed, as in a tuning file or a dump.
  [[nodiscard]] bool isComplete() const;
  /// The schedule, if it is complete, has its family and loop, and leaves no choice.
  [[nodiscard]] std::optional<Schedule> schedule() const;

private:
  static std::size_t indexOf(const ScheduleField& field) {
    return &field - scheduleFields().data();
  }

  std::vector<std::vector<int>> values_{scheduleFields().size()};
};

/// What FixedFields::parse reads back. Unless `inFull`, it leaves out what it may.
std::string toString(const Schedule& schedule, bool inFull = false);

} // namespace attnc
