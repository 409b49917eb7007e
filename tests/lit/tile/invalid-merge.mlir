// RUN: attnc-opt %s %{verify}
// A merge reads f32 splits of one size, and stores through gathers of buffers.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %tiles = tile.buffer times %n : [1, 4] i32
  %parts = tile.buffer times %n : [1, H, 16, 64] f32
  %logs = tile.buffer times %n : [1, H, 32] f32
  %out = tile.buffer : [B, H, M, 64] f16
  %rows = attn.gather %out : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  // expected-error @below {{f32 buffers of outputs and LSEs with a fixed tile size}}
  tile.merge %parts, %logs, %logs by %tiles rows %n batches %n into %rows
      : [1, H, 16, 64] f32, [1, H, 32] f32, [1, 4] i32 -> [B, H, M, 64] f16 {
  ^bb0(%o: f32, %lse: f32, %residual: f32, %b: i32, %h: i32, %i: i32, %c: i32):
    tile.yield %o : f32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %tiles = tile.buffer times %n : [1, 4] i32
  %parts = tile.buffer times %n : [1, H, 16, 64] f32
  %logs = tile.buffer times %n : [1, H, 16] f32
  %out = tile.buffer : [B, H, M, 64] f16
  %rows = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  // expected-error @below {{stores through gathers of buffers}}
  tile.merge %parts, %logs, %logs by %tiles rows %n batches %n into %rows
      : [1, H, 16, 64] f32, [1, H, 16] f32, [1, 4] i32 -> [B, H, M, 64] f16 {
  ^bb0(%o: f32, %lse: f32, %residual: f32, %b: i32, %h: i32, %i: i32, %c: i32):
    tile.yield %o : f32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %tiles = tile.buffer times %n : [1, 4] i32
  %parts = tile.buffer times %n : [1, H, 16, 32] f32
  %logs = tile.buffer times %n : [1, H, 16] f32
  %out = tile.buffer : [B, H, M, 64] f16
  %rows = attn.gather %out : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  // expected-error @below {{of its width}}
  tile.merge %parts, %logs, %logs by %tiles rows %n batches %n into %rows
      : [1, H, 16, 32] f32, [1, H, 16] f32, [1, 4] i32 -> [B, H, M, 64] f16 {
  ^bb0(%o: f32, %lse: f32, %residual: f32, %b: i32, %h: i32, %i: i32, %c: i32):
    tile.yield %o : f32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %tiles = tile.buffer times %n : [1, 4] i32
  %parts = tile.buffer times %n : [1, H, 16, 64] f32
  %logs = tile.buffer times %n : [1, H, 16] f32
  %out = tile.buffer : [B, H, M, 64] f16
  %rows = attn.gather %out : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  // expected-error @below {{needs its epilogue to take}}
  tile.merge %parts, %logs, %logs by %tiles rows %n batches %n into %rows
      : [1, H, 16, 64] f32, [1, H, 16] f32, [1, 4] i32 -> [B, H, M, 64] f16 {
  ^bb0(%o: f32):
    tile.yield %o : f32
  }
  attn.return %q : [B, H, M, 64] f16
}
