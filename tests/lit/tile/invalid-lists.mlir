// RUN: attnc-opt %s %{verify}
// Lists are buffers of four integers a row, whose length only kernels may rely on.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{is an output, so its type must give its sizes}}
  %out = tile.buffer times %n : [B, H, M, 64] f16
  attn.return %out : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{only kernels, look-ups and gathers can use it}}
  %some = tile.buffer times %n : [B, H, M, 64] f16
  %t = attn.cast %some : [B, H, M, 64] f16 to f32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %tiles = tile.buffer times %n : [1, 4] i32
  // expected-error @below {{fills two buffers of four i32 a row}}
  tile.split %n to %tiles, %tiles step 16 workers %n heads %n partials %n : [1, 4] i32 rows {
  ^bb0(%b: i32):
    tile.yield %n : i32
  } blocks {
  ^bb0(%b: i32):
    tile.yield %n : i32
  } finest {
  ^bb0(%b: i32):
    tile.yield %n : i32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %given: [1, 4] i32, %n: i32) {
  %tiles = tile.buffer times %n : [1, 4] i32
  // expected-error @below {{fills a buffer of four i32 a row}}
  tile.scheduler %n to %given : [1, 4] i32 tiles {
  ^bb0(%b: i32):
    tile.yield %n : i32
  } blocks {
  ^bb0(%b: i32):
    tile.yield %n : i32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  %tiles = tile.buffer times %n : [1, 4] i32
  // expected-error @below {{needs its tiles to yield one 'i32'}}
  tile.scheduler %n to %tiles : [1, 4] i32 tiles {
  ^bb0(%b: i32):
    tile.yield %f : f32
  } blocks {
  ^bb0(%b: i32):
    tile.yield %n : i32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %list = tile.buffer : [8, 3] i32
  tile.kernel <"h100", ""> {
    // expected-error @below {{needs a list of i32}}
    tile.items %n, %n, %n step 64 listed %list : [8, 3] i32 {
    ^bb0(%b: i32, %h: i32, %row: i32, %end: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %given: [1, 4] i32, %n: i32) {
  tile.kernel <"h100", ""> {
    tile.items %n, %n, %n step 64 {
    ^bb0(%b: i32, %h: i32, %row: i32, %end: i32):
      // expected-error @below {{reads the list of a tile.split}}
      %entry:4 = tile.entry %given[%b] : [1, 4] i32
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
