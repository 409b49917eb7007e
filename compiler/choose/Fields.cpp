#include "compiler/choose/Fields.h"

#include "compiler/Refuse.h"

#include <fmt/ranges.h>

#include <charconv>
#include <ranges>

namespace attnc {
namespace {

using Words = std::span<const std::string_view>;

constexpr std::array<std::string_view, 2> kFamilies{"ampere", "hopper"};
constexpr std::array<std::string_view, 7> kLoops{"forward", "shared-p",         "gradient",  "dkdv",
                                                 "dkdvdq",  "dkdvdq-warpgroup", "dkdv-split"};
constexpr bool kOptional = true;

template <auto Member>
constexpr ScheduleField number(std::string_view name, int least, int most, int step = 1,
                               bool isOptional = false, Words words = {}) {
  const auto set = [](Schedule& s, int value) {
    s.*Member = static_cast<FieldType<Member>>(value);
  };
  return {name, &getField<Member>, set, least, most, step, isOptional, words};
}

template <auto Member> constexpr ScheduleField word(std::string_view name, Words words) {
  return number<Member>(name, 0, static_cast<int>(words.size()) - 1, 1, kOptional, words);
}

constexpr std::array kFields{
    word<&Schedule::family>("family", kFamilies),
    word<&Schedule::loop>("loop", kLoops),
    number<&Schedule::blockM>("blockM", 16, 256, 16),
    number<&Schedule::blockN>("blockN", 16, 256, 16),
    number<&Schedule::stages>("stages", 1, 8),
    number<&Schedule::spareSlot>("spareSlot", 0, 1),
    number<&Schedule::bandRows>("bandRows", 16, 64, 16),
    number<&Schedule::parts>("parts", 1, 2),
    number<&Schedule::queryInRegisters>("queryInRegisters", 0, 1),
    number<&Schedule::queryBuffers>("queryBuffers", 1, 2),
    number<&Schedule::storeColumns>("storeColumns", 0, 256, 64),
    number<&Schedule::lazyMaximum>("lazyMaximum", 0, 1),
    number<&Schedule::resident>("resident", 1, 16),
    number<&Schedule::keepsCodes>("keepsCodes", 0, 1, 1, kOptional),
    number<&Schedule::readsOnce>("readsOnce", 0, 1, 1, kOptional),
    number<&Schedule::packedHeads>("packedHeads", 0, 1, 1, kOptional),
    number<&Schedule::splits>("splits", 1, 256, 1, kOptional),
    number<&Schedule::splitBlocks>("splitBlocks", 1, 4096, 1, kOptional),
    number<&Schedule::splitFill>("splitFill", 0, 1600, 1, kOptional),
};

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

/// Takes what comes before `separator` off `text`, and the separator.
std::string_view takeUntil(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return trimmed(first);
}

const ScheduleField& fieldNamed(std::string_view name) {
  const auto* field = std::ranges::find(kFields, name, &ScheduleField::name);
  if (field == kFields.end())
    refuse("a schedule has no field '{}'; write name=value,... with {}", name.substr(0, 64),
           fmt::join(std::views::transform(kFields, &ScheduleField::name), ", "));
  return *field;
}

int valueIn(const ScheduleField& field, std::string_view text) {
  if (!field.words.empty()) {
    const auto found = std::ranges::find(field.words, text);
    if (found == field.words.end())
      refuse("{} must be one of {}, not '{}'; leave it out to have it chosen", field.name,
             fmt::join(field.words, ", "), text.substr(0, 64));
    return static_cast<int>(found - field.words.begin());
  }
  int value = -1;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
  if (parsed.ptr != text.data() + text.size() || value < field.least || value > field.most ||
      value % field.step != 0)
    refuse("{} must be {} from {} to {}, not '{}'; leave it out to have it chosen", field.name,
           field.step > 1 ? fmt::format("a multiple of {}", field.step) : "a whole number",
           field.least, field.most, text.substr(0, 64));
  return value;
}

} // namespace

std::string ScheduleField::spell(int value) const {
  return words.empty() ? std::to_string(value) : std::string(words[value]);
}

std::span<const ScheduleField> scheduleFields() { return kFields; }

void FixedFields::parse(std::string_view text) {
  while (!trimmed(text).empty()) {
    std::string_view entry = takeUntil(text, ',');
    const ScheduleField& field = fieldNamed(takeUntil(entry, '='));
    std::vector<int>& own = values_[indexOf(field)];
    own = {valueIn(field, takeUntil(entry, '|'))};
    while (!entry.empty()) {
      if (field.words.empty()) refuse("{} takes one value; drop the '|'", field.name);
      if (const int value = valueIn(field, takeUntil(entry, '|')); !allows(field, value))
        own.push_back(value);
    }
  }
}

std::string FixedFields::entryOf(const ScheduleField& field) const {
  const auto spell = [&](int value) { return field.spell(value); };
  return fmt::format("{}={}", field.name,
                     fmt::join(std::views::transform(values(field), spell), "|"));
}

bool FixedFields::isComplete() const {
  return std::ranges::all_of(kFields, [&](const ScheduleField& field) {
    return field.isOptional || !values(field).empty();
  });
}

std::optional<Schedule> FixedFields::schedule() const {
  Schedule schedule;
  for (const ScheduleField& field : kFields) {
    if (values(field).size() == 1)
      field.set(schedule, values(field).front());
    else if (!field.isOptional || !field.words.empty())
      return std::nullopt;
  }
  return schedule;
}

std::string toString(const Schedule& schedule, bool inFull) {
  std::vector<std::string> entries;
  for (const ScheduleField& field : kFields)
    if (inFull || !field.isOptional || !field.words.empty() ||
        field.get(schedule) != field.get(Schedule()))
      entries.push_back(fmt::format("{}={}", field.name, field.spell(field.get(schedule))));
  return fmt::to_string(fmt::join(entries, ","));
}

} // namespace attnc
