// RUN: attnc-opt %s %{verify}
// Loads and stores match their tensors.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    // expected-error @below {{needs a float matrix, and a tensor of its type}}
    %t = tile.load %q[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xbf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    %a = tile.load %q[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
    // expected-error @below {{must store into a tile.buffer}}
    tile.store %a, %q[%n, %n, %n, %n] : <64x64xf16>, [B, H, M, 64] f16
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  %lse = tile.buffer : [B, H, M] f32
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    // expected-error @below {{stores one column of f32 into a tensor of rank 3}}
    tile.store %t, %lse[%n, %n, %n, %n] : <64x64xf32>, [B, H, M] f32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{mixes wide runs of columns}}
  tile.kernel <"h100", ""> {
    %j = tile.iota %n wide : <1x64xi32>
    %other = tile.iota %n : <1x64xi32>
  }
  attn.return %q : [B, H, M, 64] f16
}
