#ifndef ATTNC_TILE_TD
#define ATTNC_TILE_TD

include "dialect/attn/Attn.td"
include "dialect/tile/Enums.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::attnc::tile";
  let summary = "Kernels as loops over tiles";
  let description = [{
    The IR of stages 3 and 4. It is internal: it may change in any release.

    Stage 3 has loops over tiles, whose sizes and register layouts suit the schedule.
    Stage 4 adds roles, rings of buffers in shared
    memory, fences, and asynchronous copies and matmuls. Scalars are `arith` and `math` ops, and control
    flow is `scf`. In the graph's body, outside any kernel, the ops are the host's launch plan.
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
  let dependentDialects = ["::attnc::attn::AttnDialect", "::mlir::scf::SCFDialect"];
}

class Tile_Type<string name, string keyword> : TypeDef<Tile_Dialect, name> {
  let mnemonic = keyword;
}

class Tile_MatrixType<string name, string keyword> : Tile_Type<name, keyword> {
  let parameters = (ins "int64_t":$rows, "int64_t":$columns, "::mlir::Type":$elementType);
  let assemblyFormat = "`<` custom<Matrix>($rows, $columns, $elementType) `>`";
  let genVerifyDecl = 1;
}

def Tile_Tile : Tile_MatrixType<"Tile", "tile"> {
  let summary = "matrix in registers";
  let description = [{
    Rows are 1 or a multiple of 16. The width picks the register layout, from a closed set:

    | columns | holds | layout |
    | --- | --- | --- |
    | 1 | one value a row | the four lanes that share a row each have a copy |
    | 4 | partial sums of a row | one in each of those lanes |
    | a multiple of 16 | a matrix | a tensor-core accumulator; if 16 or 8 bits wide, an A operand |
  }];
}

def Tile_Code : Tile_Type<"Code", "code"> {
  let summary = "element of a shared matrix that stays as an `attn.dequantize` finds it";
  let description = [{
    It gives the type of the numbers, that of the codes and their bits, the codes in a row and in a group
    of one scale, which is 0 with no scales, and the scales' type. A row holds its codes and then its scales, and takes an
    odd number of 16 bytes.

    ```mlir
    !tile.shared<32x128x!tile.code<bf16, ui8, 4, 128, 32, f16>>
    ```
  }];
  let parameters = (ins "::mlir::Type":$number, "::mlir::Type":$stored, "int64_t":$bits,
                        "int64_t":$width, "int64_t":$group, "::mlir::Type":$scale);
  let assemblyFormat = "`<` params `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    int64_t getRowBytes() const;
  }];
}

def Tile_Shared : Tile_MatrixType<"Shared", "shared"> {
  let summary = "matrix in shared memory";
  let description = [{
    Elements of 8, 16 or 32 bits, in panels 128 bytes wide, under the 128-byte swizzle. Or rows of `!tile.code`, one after another.
  }];
  let extraClassDeclaration = [{
    int64_t getPanelColumns() const {
      return attn::isByte(getElementType()) ? 128 : getElementType().isF32() ? 32 : 64;
    }
    int64_t getBytes() const;
  }];
}

def Tile_Pending : Tile_MatrixType<"Pending", "pending"> {
  let summary = "result of a matmul in flight";
  let description = [{ Only `tile.wait` or a further `tile.matmul_async` may use it. }];
}

def Tile_Ring : Tile_Type<"Ring", "ring"> { let summary = "ring of buffers in shared memory"; }
def Tile_Port : Tile_Type<"Port", "port"> { let summary = "role's position in a ring"; }
def Tile_Slot : Tile_Type<"Slot", "slot"> { let summary = "buffer of a ring, while it is held"; }
def Tile_Scratch : Tile_Type<"Scratch", "scratch"> { let summary = "shared memory for stores"; }
def Tile_PingPong : Tile_Type<"PingPong", "ping_pong"> { let summary = "place in the ping-pong"; }
def Tile_Counter : Tile_Type<"Counter", "counter"> { let summary = "counter in the workspace"; }
def Tile_Summary : Tile_Type<"Summary", "summary"> { let summary = "bounds on a table's parts"; }
def Tile_TensorMap : Tile_Type<"TensorMap", "tensor_map"> {
  let summary = "tensor as TMA sees it";
}

def Tile_ScheduleAttr : AttrDef<Tile_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "every decision about how one attention runs";
  let description = [{
    The GPU's name, and the fields of `Schedule` (`compiler/choose/Schedule.h`) as a string.

    ```mlir
    #tile.schedule<"h100", "blockM=128,blockN=128,stages=5">
    ```
  }];
  let parameters = (ins StringRefParameter<>:$gpu, StringRefParameter<>:$fields);
  let assemblyFormat = "`<` $gpu `,` $fields `>`";
}

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;

// Runs on the host, as part of the launch plan.
class Tile_HostOp<string mnemonic, list<Trait> traits = []>
    : Tile_Op<mnemonic, !listconcat([HasParent<"::attnc::attn::GraphOp">], traits)>;

// Runs in a kernel.
def Tile_InKernel : NativeOpTrait<"InKernel"> { let cppNamespace = "::attnc::tile"; }
class Tile_DeviceOp<string mnemonic, list<Trait> traits = []>
    : Tile_Op<mnemonic, !listconcat([Tile_InKernel], traits)>;

// Synchronizes, or changes hidden state: upstream passes neither move, merge nor drop it.
class Tile_OrderedOp<string mnemonic, list<Trait> traits = []>
    : Tile_DeviceOp<mnemonic, !listconcat([MemoryEffects<[MemRead, MemWrite]>], traits)>;

class Tile_Count<int least, int most>
    : ConfinedAttr<I64Attr, [IntMinValue<least>, IntMaxValue<most>]>;

#endif
