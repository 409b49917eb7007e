// Each query sees the keys of its own document.
attn.graph @documents(
    %q: [B, H, M, 64] f16,
    %k: [B, H, N, 64] f16,
    %v: [B, H, N, 64] f16,
    %ids: [B, N] i32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %masked = attn.mask %s : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %mine = attn.lookup %ids[%b, %i] : [B, N] i32
    %theirs = attn.lookup %ids[%b, %j] : [B, N] i32
    %visible = arith.cmpi eq, %mine, %theirs : i32
    attn.yield %visible : i1
  }
  %p = attn.softmax %masked : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  %out = attn.cast %o : [B, H, M, 64] f32 to f16
  attn.return %out : [B, H, M, 64] f16
}
