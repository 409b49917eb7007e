// RUN: attnc-opt %s --schedule-kernels %{verify}
// A load must be one that a ring can feed to the tensor cores.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %out = tile.buffer : [B, H, M, 64] f16
  %c1 = arith.constant 1 : i32
  tile.kernel <"h100", ""> {
    tile.items %n, %n, %n step 64 {
    ^bb0(%b: i32, %h: i32, %row: i32, %rowEnd: i32):
      // expected-error @below {{a load before the loop reads exactly the item's rows}}
      %a = tile.load %q[%b, %h, %n] : [B, H, M, 64] f16 -> <64x64xf16>
      scf.for %j = %n to %rowEnd step %c1 : i32 {
        tile.store %a, %out[%b, %h, %row, %n] : <64x64xf16>, [B, H, M, 64] f16
      }
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %out = tile.buffer : [B, H, M, 64] f16
  %c1 = arith.constant 1 : i32
  tile.kernel <"h100", ""> {
    tile.items %n, %n, %n step 64 {
    ^bb0(%b: i32, %h: i32, %row: i32, %rowEnd: i32):
      scf.for %j = %n to %rowEnd step %c1 : i32 {
        // expected-error @below {{what is loaded goes only to matmuls}}
        %a = tile.load %q[%b, %h, %j] : [B, H, M, 64] f16 -> <64x64xf16>
        tile.store %a, %out[%b, %h, %row, %n] : <64x64xf16>, [B, H, M, 64] f16
      }
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
