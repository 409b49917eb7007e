// RUN: attnc-opt %s %{verify}
// A graph returns tensors, each under a name of its own.

// expected-error @below {{must end with an attn.return of at least one tensor}}
attn.graph @g(%q: [B, H, M, 64] f16) {
  %m = attn.dim "M"
}

// -----

// expected-error @below {{unless it updates an input}}
attn.graph @g(%q: [B, H, M, 64] f16) -> () {
  attn.return
}

// -----

// expected-error @below {{names 2 outputs but returns 1}}
attn.graph @g(%q: [B, H, M, 64] f16) -> (out, lse) {
  attn.return %q : [B, H, M, 64] f16
}

// -----

// expected-error @below {{has two inputs or outputs named 'q'}}
attn.graph @g(%q: [B, H, M, 64] f16) -> (q) {
  attn.return %q : [B, H, M, 64] f16
}
