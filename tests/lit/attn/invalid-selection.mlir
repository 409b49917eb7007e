// RUN: attnc-opt %s %{verify}
// Heads are added up in whole groups, and at least one key is chosen.

attn.graph @g(%s: [B, 6, M, N] f32) {
  // expected-error @below {{can't cut 6 heads into groups of 4}}
  %total = attn.sum_heads %s by 4 : [B, 6, M, N] f32
  attn.return %s : [B, 6, M, N] f32
}

// -----

attn.graph @g(%s: [B, H, M, N] f32) {
  // expected-error @below {{chooses 1 to 2^20 keys, not 0}}
  %values, %indices = attn.top_k %s count 0 : [B, H, M, N] f32
  attn.return %s : [B, H, M, N] f32
}

// -----

attn.graph @g(%q: [B, 4, M, 64] f16, %k: [B, 4, N, 64] f16, %n: i32) {
  // expected-error @below {{adds up groups of heads that share their keys}}
  %kth = attn.selection %q, %k rank %n : [B, 4, M, 64] f16, [B, 4, N, 64] f16 -> [B, 1, M] f32
      term { ^bb0: } score { ^bb0: } mask { ^bb0: }
  attn.return %kth : [B, 1, M] f32
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{needs a region for each result}}
  %lists = attn.selection %q, %k : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, M, 8] i32
      term { ^bb0: } score { ^bb0: } mask { ^bb0: }
  attn.return %lists : [B, H, M, 8] i32
}
