// RUN: attnc-opt %s %{verify}
// The sizes and element types of matrices.

// expected-error @below {{a tile has 1 row and 1 or 4 columns, or multiples of 16 up to 1024}}
!t = !tile.tile<24x64xf32>

// -----

// expected-error @below {{an 8-bit or 16-bit tile must be a whole matrix}}
!t = !tile.tile<64x1xf16>

// -----

// expected-error @below {{a tile holds f8E4M3FN, f16, bf16, f32, i1, i8, i32 or i64}}
!t = !tile.tile<64x64xf64>

// -----

// expected-error @below {{a shared matrix has floats or codes}}
!t = !tile.shared<64x64xi32>

// -----

// expected-error @below {{a pending product has 64 rows of f32}}
!t = !tile.pending<128x64xf32>
