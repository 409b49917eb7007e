// RUN: attnc-opt %s %{verify}
// Areas of shared memory are aligned, apart, and within the total.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    // expected-error @below {{needs slots aligned to 1024 bytes}}
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1 at 512
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    // expected-error @below {{needs banks aligned to 1024 bytes}}
    %staging = tile.scratch bytes 1536 banks 1
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{has areas of shared memory that overlap}}
  tile.kernel <"h100", ""> grid %n shared 32768 {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1 at 0 control 8192
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{or pass its total}}
  tile.kernel <"h100", ""> grid %n shared 8192 {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1 lockstep at 0
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
