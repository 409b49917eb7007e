// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// Work that is listed on the device, done in splits and merged.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // CHECK: tile.buffer times %{{.+}} : [1, 4] i32
  %tiles = tile.buffer times %n : [1, 4] i32
  %splits = tile.buffer times %n : [1, 4] i32
  // CHECK: tile.scheduler {{.+}} to %{{.+}} front : [1, 4] i32 tiles {
  // CHECK: } blocks {
  tile.scheduler %n to %tiles front : [1, 4] i32 tiles {
  ^bb0(%b: i32):
    tile.yield %n : i32
  } blocks {
  ^bb0(%b: i32):
    tile.yield %b : i32
  }
  %packed = tile.buffer : [1, H, M, 64] f16
  // CHECK: } clears %{{.+}} : [1, H, M, 64] f16 but {
  // CHECK: } for {
  tile.scheduler %n to %tiles front : [1, 4] i32 tiles {
  ^bb0(%b: i32):
    tile.yield %n : i32
  } blocks {
  ^bb0(%b: i32):
    tile.yield %b : i32
  } clears %packed : [1, H, M, 64] f16 but {
  ^bb0(%b: i32):
    tile.yield %b : i32
  } for {
  ^bb0(%b: i32):
    tile.yield %n : i32
  }
  // CHECK: tile.split many {{.+}} step 16 workers {{.+}} whole : [1, 4] i32 rows {
  // CHECK: } finest {
  tile.split many %n to %splits, %tiles step 16 workers %n heads %n partials %n whole
      : [1, 4] i32 rows {
  ^bb0(%b: i32):
    tile.yield %n : i32
  } blocks {
  ^bb0(%b: i32):
    tile.yield %n : i32
  } finest {
  ^bb0(%b: i32):
    tile.yield %n : i32
  }
  tile.kernel <"h100", ""> {
    // CHECK: tile.items {{.+}} step 16 listed %{{.+}} : [1, 4] i32 {
    tile.items %n, %n, %n step 16 listed %splits : [1, 4] i32 {
    ^bb0(%b: i32, %h: i32, %row: i32, %end: i32):
      // CHECK: tile.entry %{{.+}}[%{{.+}}] : [1, 4] i32
      %entry:4 = tile.entry %splits[%b] : [1, 4] i32
    }
  }
  %parts = tile.buffer times %n : [1, H, 16, 64] f32
  %shifts = tile.buffer times %n : [1, H, 16] f32
  %totals = tile.buffer times %n : [1, H, 16] f32
  %out = tile.buffer : [B, H, M, 64] f16
  %rows = attn.gather %out : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  // CHECK: tile.merge {{.+}} by %{{.+}} rows %{{.+}} batches %{{.+}} into {{.+}} -> [B, H, M, 64] f16 {
  tile.merge %parts, %shifts, %totals by %tiles rows %n batches %n into %rows
      : [1, H, 16, 64] f32, [1, H, 16] f32, [1, 4] i32 -> [B, H, M, 64] f16 {
  ^bb0(%o: f32, %lse: f32, %residual: f32, %b: i32, %h: i32, %i: i32, %c: i32):
    tile.yield %o : f32
  }
  attn.return %out : [B, H, M, 64] f16
}
