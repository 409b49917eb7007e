// One paged tensor gives both the queries and the keys.
attn.graph @self(%x: [C, H, 16, 64] f16, %v: [B, H, 16*W, 64] f16, %table: [B, W] i32)
    -> (out) hints {B = 8, H = 16, W = 256} {
  %size = arith.constant 16 : i32
  %rows = attn.gather %x : [C, H, 16, 64] f16 -> [B, H, 16*W, 64] f16 {
  ^bb0(%b: i32, %h: i32, %j: i32):
    %entry = arith.floordivsi %j, %size : i32
    %page = attn.lookup %table[%b, %entry] : [B, W] i32
    %row = attn.remainder %j, %size : i32
    attn.place %page, %h, %row
  }
  %scores = attn.matmul %rows, %rows transpose_b : [B, H, 16*W, 64] f16, [B, H, 16*W, 64] f16
  %weights = attn.softmax %scores : [B, H, 16*W, 16*W] f32
  %mixed = attn.matmul %weights, %v : [B, H, 16*W, 16*W] f32, [B, H, 16*W, 64] f16
  %out = attn.cast %mixed : [B, H, 16*W, 64] f32 to f16
  attn.return %out : [B, H, 16*W, 64] f16
}
