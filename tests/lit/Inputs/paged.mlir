// Decoding from pages of 16 keys, with four query heads to each head of the cache.
attn.graph @paged(%q: [B, 4*H, M, 64] f16, %k: [P, H, 16, 64] f16, %v: [P, H, 16, 64] f16,
                  %pages: [B, W] i32, %lengths: [B] i32) hints {B = 2, H = 2, M = 1, W = 512} {
  %size = arith.constant 16 : i32
  %keys = attn.gather %k : [P, H, 16, 64] f16 -> [B, H, 16*W, 64] f16 {
  ^bb0(%b: i32, %h: i32, %j: i32):
    %entry = arith.floordivsi %j, %size : i32
    %page = attn.lookup %pages[%b, %entry] : [B, W] i32
    %row = attn.remainder %j, %size : i32
    attn.place %page, %h, %row
  }
  %values = attn.gather %v : [P, H, 16, 64] f16 -> [B, H, 16*W, 64] f16 {
  ^bb0(%b: i32, %h: i32, %j: i32):
    %entry = arith.floordivsi %j, %size : i32
    %page = attn.lookup %pages[%b, %entry] : [B, W] i32
    %row = attn.remainder %j, %size : i32
    attn.place %page, %h, %row
  }
  %kk = attn.repeat_heads %keys by 4 : [B, H, 16*W, 64] f16
  %vv = attn.repeat_heads %values by 4 : [B, H, 16*W, 64] f16
  %s = attn.matmul %q, %kk transpose_b : [B, 4*H, M, 64] f16, [B, 4*H, 16*W, 64] f16
  %masked = attn.mask %s : [B, 4*H, M, 16*W] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %length = attn.lookup %lengths[%b] : [B] i32
    %visible = arith.cmpi slt, %j, %length : i32
    attn.yield %visible : i1
  }
  %p = attn.softmax %masked : [B, 4*H, M, 16*W] f32
  %o = attn.matmul %p, %vv : [B, 4*H, M, 16*W] f32, [B, 4*H, 16*W, 64] f16
  %out = attn.cast %o : [B, 4*H, M, 64] f32 to f16
  attn.return %out : [B, 4*H, M, 64] f16
}
