// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// Loads, products and stores of tiles.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  // CHECK: tile.buffer : [B, H, M] f32
  %lse = tile.buffer : [B, H, M] f32
  tile.kernel <"h100", ""> {
    // CHECK: tile.items %{{.+}}, %{{.+}}, %{{.+}} step 64 {
    tile.items %n, %n, %n step 64 {
    ^bb0(%batch: i32, %head: i32, %row: i32, %rowEnd: i32):
      // CHECK: tile.load %{{.+}}[{{.+}}] : [B, H, M, 64] f16 -> <64x64xf16>
      %a = tile.load %q[%batch, %head, %row] : [B, H, M, 64] f16 -> <64x64xf16>
      // CHECK: tile.fill %{{.+}} : <64x64xf32>
      %t = tile.fill %f : <64x64xf32>
      // CHECK: tile.matmul {{.+}} transpose_b plus {{.+}} -> <64x64xf32>
      %s = tile.matmul %a, %a transpose_b plus %t : !tile.tile<64x64xf32>
          : !tile.tile<64x64xf16>, !tile.tile<64x64xf16> -> <64x64xf32>
      // CHECK: tile.iota %{{.+}} : <64x1xi32>
      %i = tile.iota %row : <64x1xi32>
      // CHECK: tile.keep_columns %{{.+}} from %{{.+}} : !tile.tile<64x1xi32> zeros : <64x64xf32>
      %kept = tile.keep_columns %s from %i : !tile.tile<64x1xi32> zeros : <64x64xf32>
      // CHECK: tile.row_max %{{.+}} : <64x64xf32>
      %max = tile.row_max %kept : <64x64xf32>
      // CHECK: tile.store %{{.+}}, %{{.+}}[{{.+}}, %{{.+}}] : <64x1xf32>, [B, H, M] f32
      tile.store %max, %lse[%batch, %head, %row, %n] : <64x1xf32>, [B, H, M] f32
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
