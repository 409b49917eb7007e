// RUN: attnc-opt %s %{verify}
// A map's result has the shape to which its inputs broadcast.

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    // expected-error @below {{has an input that doesn't broadcast to its result}}
    %u = tile.map %t : !tile.tile<64x64xf32> -> <64x32xf32> {
    ^bb0(%x: f32):
      tile.yield %x : f32
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x1xf32>
    // expected-error @below {{must give the shape to which its inputs broadcast}}
    %u = tile.map %t : !tile.tile<64x1xf32> -> <64x64xf32> {
    ^bb0(%x: f32):
      tile.yield %x : f32
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    // expected-error @below {{sums a float matrix into four columns of f32}}
    %u, %sums = tile.map %t : !tile.tile<64x64xf32> -> <64x64xf32>, !tile.tile<64x4xf32> {
    ^bb0(%x: f32):
      tile.yield %x : f32
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
