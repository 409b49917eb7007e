// RUN: attnc-opt %s %{verify}
// What loops take and carry.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    // expected-error @below {{needs its body to take a batch, a head and two rows}}
    tile.items %n, %n, %n step 64 {
    ^bb0(%row: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    // expected-error @below {{needs its test to yield one 'i1'}}
    %next = tile.seek %n to %n {
    ^bb0(%i: i32):
      tile.yield %i : i32
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %counter = tile.counter
  tile.kernel <"h100", ""> {
    // expected-error @below {{can carry only scalars, tiles and slots}}
    %last = scf.for %i = %n to %n step %n iter_args(%t = %counter) -> !tile.counter : i32 {
      scf.yield %t : !tile.counter
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
