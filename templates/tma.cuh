// ---- Hopper: TMA --------------------------------------------------------------------------------

INLINE bool electOne() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Of sequences that lie end to end. In the batch's place it takes the row at which one ends, and
// its strides turn (kFarRow - end + row, end, kFarRow) into that row's address. So rows from the
// end on lie outside the map.
struct alignas(64) PackedMap {
  static constexpr u32 kFarRow = 1 << 30;
  u64 opaque[16];
};

INLINE void loadBox(u32 to, const TensorMap& map, Place at, int column, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
               "l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(barrier)
               : "memory");
}
INLINE void loadBox(u32 to, const PackedMap& map, Place at, int column, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
               "l"(&map), "r"(column), "r"(map.kFarRow - at.batch + at.row), "r"(at.head),
               "r"(at.batch), "r"(map.kFarRow), "r"(barrier)
               : "memory");
}

INLINE void storeBox(const TensorMap& map, Place at, int column, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
               " [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
               "r"(from), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}
INLINE void storeBox(const PackedMap& map, Place at, int column, u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
               " [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
               "r"(from), "r"(column), "r"(map.kFarRow - at.batch + at.row), "r"(at.head),
               "r"(at.batch), "r"(map.kFarRow)
               : "memory");
}

INLINE void prefetchBox(const TensorMap& map, Place at, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}
INLINE void prefetchBox(const PackedMap& map, Place at, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(column), "r"(map.kFarRow - at.batch + at.row), "r"(at.head), "r"(at.batch),
               "r"(map.kFarRow)
               : "memory");
}

template <class Map> INLINE void prefetchMap(const Map& map) {
  if (threadIdx.x == 32) asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

template <class T, int Columns, class Map>
INLINE void prefetchRows(const Map& map, int batch, int head, int row) {
  if (uniform(warpInRole()) != 0 || !electOne()) return;
  UNROLL for (int column = 0; column < Columns; column += kPanel<T>)
    prefetchBox(map, {batch, head, row}, column);
}
