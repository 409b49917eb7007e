// ---- Sums that many CTAs add to -----------------------------------------------------------------

template <class T, int Rank> INLINE i64 elementCount(const View<T, Rank>& tensor) {
  i64 count = 1;
  UNROLL for (int axis = 0; axis < Rank; ++axis)
    count *= tensor.sizes[axis];
  return count;
}

// Whether its elements lie in row-major order, with no gaps.
template <class T, int Rank> INLINE bool isDense(const View<T, Rank>& tensor) {
  bool dense = true;
  i64 stride = 1;
  UNROLL for (int axis = Rank - 1; axis >= 0; stride *= tensor.sizes[axis--])
    dense &= tensor.sizes[axis] == 1 || tensor.strides[axis] == stride;
  return dense;
}

// By the whole grid, with each element's number in row-major order.
template <class T, int Rank, class F> INLINE void setElements(const View<T, Rank>& tensor, F f) {
  NO_UNROLL for (i64 n = blockIdx.x * blockDim.x + threadIdx.x; n < elementCount(tensor);
                 n += gridDim.x * blockDim.x) {
    auto* address = tensor.data;
    u64 rest = n;
    UNROLL for (int axis = Rank - 1; axis > 0; rest /= u32(tensor.sizes[axis--]))
      address += i64(rest % u32(tensor.sizes[axis])) * tensor.strides[axis];
    address[i64(rest) * tensor.strides[0]] = f(n);
  }
}

template <class T, int Rank> INLINE void clearElements(const View<T, Rank>& tensor) {
  const i64 bytes = elementCount(tensor) * sizeof *tensor.data;
  i64 span = 1;
  UNROLL for (int axis = 0; axis < Rank; ++axis)
    span += tensor.strides[axis] < 0 ? bytes : (tensor.sizes[axis] - 1) * tensor.strides[axis];
  if (span != elementCount(tensor) || (bytes | u64(tensor.data)) % 16 != 0)
    return setElements(tensor, [](i64) { return 0; });
  for (i64 n = blockIdx.x * blockDim.x + threadIdx.x; n < bytes / 16; n += gridDim.x * blockDim.x)
    reinterpret_cast<uint4*>(tensor.data)[n] = {};
}

// Adds up what goes to one place before it calls `add`: down a warp's rows where they share their
// places, and else along a thread's rows, and then across the warp. Its order is fixed.
template <class In, class Places, class Add>
INLINE void addTermsWith(const In& values, const Places& places, Add add) {
  auto across = [](float sum, int least) {
    UNROLL for (int lanes = 16; lanes >= least; lanes /= 2)
      sum += __shfl_xor_sync(~0u, sum, lanes);
    return sum;
  };
  if constexpr (Places::R == 1) {
    UNROLL for (int c = 0; c < In::C; ++c) {
      float sum = 0;
      UNROLL for (int r = 0; r < In::R; ++r)
        sum += values.at(r, c);
      sum = across(sum, 4);
      if (laneIndex() < 4 && sum != 0) add(places.at(0, c), sum);
    }
  } else if constexpr (Places::C < In::C) {
    UNROLL for (int i = 0; i < In::R * In::C; ++i)
      if (const int r = i / In::C, c = i % In::C; values.at(r, c) != 0)
        add(places.at(r, 0) + firstColumn() + columnOf(c), values.at(r, c));
  } else {
    i64 place = places.at(0, 0);
    float sum = 0;
    UNROLL for (int i = 0; i < In::R * In::C; ++i) {
      const i64 next = places.at(i / In::C, i % In::C);
      if (next != place && sum != 0) add(place, sum);
      sum = next != place ? 0 : sum;
      if (In::C > 1 || laneIndex() % 4 == 0) sum += values.at(i / In::C, i % In::C);
      place = next;
    }
    if (__all_sync(~0u, place == __shfl_sync(~0u, place, 0))) {
      sum = across(sum, 1);
      if (laneIndex() != 0) return;
    }
    if (sum != 0) add(place, sum);
  }
}

// A buffer's rows are padded to 16 bytes.
template <class T, int Rank> INLINE T* addressOfPlace(const View<T, Rank>& sums, i64 place) {
  const int width = sums.sizes[Rank - 1], padding = -width & (16 / sizeof(T) - 1);
  if (Rank > 1 && padding != 0) place += u64(place) / u32(width) * padding;
  return sums.data + place;
}

// The power of two by which a float becomes an integer of at most 34 bits.
INLINE double scaleUnder(const View<int, 1>& largest) {
  return __longlong_as_double(i64(1023 + 126 + 34 - (*largest.data >> 23)) << 52);
}

// An atomic costs the SM the same for one float and for four. So neighbouring lanes trade pairs,
// and each adds four columns of one row.
template <class In, class Places, int Rank>
INLINE void addRuns(const In& values, const Places& places, const View<float, Rank>& sums) {
  const bool isOdd = laneIndex() % 2 != 0;
  UNROLL for (int r = 0; r < In::R; r += 2) {
    const i64 place = isOdd ? places.at(r + 1, 0) : places.at(r, 0);
    float* const row = addressOfPlace(sums, place) + laneIndex() % 4 / 2 * 4;
    UNROLL for (int c = 0; c < In::C; c += 2) {
      float x[4];
      UNROLL for (int n = 0; n < 2; ++n) {
        const float upper = values.at(r, c + n), lower = values.at(r + 1, c + n);
        const float other = __shfl_xor_sync(~0u, isOdd ? upper : lower, 1);
        x[n] = isOdd ? other : upper, x[n + 2] = isOdd ? lower : other;
      }
      if ((x[0] != 0 | x[1] != 0 | x[2] != 0 | x[3] != 0) && u64(place) < elementCount(sums))
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(row + 4 * c), "f"(x[0]),
                     "f"(x[1]), "f"(x[2]), "f"(x[3])
                     : "memory");
    }
  }
}

template <class In, class Places, int Rank>
INLINE void scatterAdd(const In& values, const Places& places, const View<float, Rank>& sums) {
  if constexpr (__CUDA_ARCH__ >= 900 && Places::C < In::C) return addRuns(values, places, sums);
  addTermsWith(values, places, [&](i64 place, float x) {
    if (u64(place) < elementCount(sums)) atomicAdd(addressOfPlace(sums, place), x);
  });
}

template <class In, class Places>
INLINE void scatterAdd(const In& values, const Places& places, const View<int, 1>& largest) {
  int bits = 0;
  addTermsWith(values, places,
               [&](i64, float x) { bits = max(bits, __float_as_int(x) & 0x7fffffff); });
  bits = __reduce_max_sync(~0u, bits);
  if (laneIndex() == 0 && bits > *(volatile int*)largest.data) atomicMax(largest.data, bits);
}

template <class In, class Places, int Rank>
INLINE void scatterAdd(const In& values, const Places& places, const View<i64, Rank>& sums,
                       const View<int, 1>& largest) {
  const double scale = scaleUnder(largest);
  addTermsWith(values, places, [&](i64 place, float x) {
    if (u64(place) < elementCount(sums))
      atomicAdd(reinterpret_cast<u64*>(addressOfPlace(sums, place)),
                u64(__double2ll_rn(x * scale)));
  });
}

template <class T> INLINE auto roundTo(float x) {
  if constexpr (Format<T>::kPaired)
    return u16(Format<T>::pack(x, 0));
  else
    return x;
}

// Of the n-th of `count` elements, over all the copies.
template <class T, int Rank> INLINE T totalOf(const View<T, Rank>& sums, i64 n, i64 count) {
  const T *own = addressOfPlace(sums, n), *const end = addressOfPlace(sums, elementCount(sums));
  const i64 stride = addressOfPlace(sums, count) - sums.data;
  T total = 0;
  _Pragma("unroll 8") for (; own < end; own += stride) total += *own;
  return total;
}

template <class T, int Rank>
INLINE void convertSums(const View<T, Rank>& target, const View<float, Rank>& sums) {
  // Finding an element's indices takes most of the time.
  if (isDense(target) && isDense(sums) && sums.sizes[0] == target.sizes[0]) {
    for (i64 n = blockIdx.x * blockDim.x + threadIdx.x; n < elementCount(sums) / 4;
         n += gridDim.x * blockDim.x) {
      const float4 x = reinterpret_cast<const float4*>(sums.data)[n];
      auto* const out = target.data + 4 * n;
      out[0] = roundTo<T>(x.x), out[1] = roundTo<T>(x.y);
      out[2] = roundTo<T>(x.z), out[3] = roundTo<T>(x.w);
    }
    if (elementCount(sums) % 4 == 0) return;
  }
  setElements(target, [&](i64 n) { return roundTo<T>(totalOf(sums, n, elementCount(target))); });
}

template <class T, int Rank>
INLINE void convertSums(const View<T, Rank>& target, const View<i64, Rank>& sums,
                        const View<int, 1>& largest) {
  const double unit = *largest.data < 0x7f800000 ? 1 / scaleUnder(largest) : infinity() * 0;
  setElements(target,
              [&](i64 n) { return roundTo<T>(totalOf(sums, n, elementCount(target)) * unit); });
}
