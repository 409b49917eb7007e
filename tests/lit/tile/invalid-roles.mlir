// RUN: attnc-opt %s %{verify}
// Roles divide a block into warps and warpgroups.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    // expected-error @below {{needs its body to take one i32}}
    tile.role "r" count 1 warps 4 {
    ^bb0:
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    // expected-error @below {{has 1 or 4 warps}}
    tile.role "r" count 1 warps 2 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{has roles with 1152 threads; a CTA has 32 to 1024}}
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 9 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 1 {
    ^bb0(%me: i32):
    }
    // expected-error @below {{must start at a multiple of its warp count}}
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
    // expected-error @below {{must come before the kernel's roles}}
    tile.start
  }
  attn.return %q : [B, H, M, 64] f16
}
