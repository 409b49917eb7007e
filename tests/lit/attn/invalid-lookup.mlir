// RUN: attnc-opt %s %{verify}
// Indices and look-ups match their tensors.

attn.graph @g(%q: [B, H, M, 64] f16) {
  %t = attn.map -> [M] i32 {
    // expected-error @below {{asks for axis 1 of a tensor with 1}}
    %i = attn.index 1
    attn.yield %i : i32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32, %n: i32) {
  // expected-error @below {{needs a tensor, and an index for each of its axes}}
  %id = attn.lookup %ids[%n] : [B, N] i32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32, %n: i32) {
  // expected-error @below {{must stand inside a region}}
  %id = attn.lookup %ids[%n, %n] : [B, N] i32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32, %n: i32) {
  %t = attn.map -> [M] i32 {
    // expected-error @below {{reads runs of 2 or 8 only from floats of rank 4}}
    %id = attn.lookup %ids[%n, %n] run 8 : [B, N] i32
    attn.yield %id : i32
  }
  attn.return %q : [B, H, M, 64] f16
}
