// Runs a fused sentence encoder from Java 22 or later, with no Python, and prints the embeddings of two texts.
//
//   python -m models.encoder encoder.onnx && ort-attention fuse encoder.onnx -o fused.onnx
//   java --enable-native-access=ALL-UNNAMED Embed.java libonnxruntime.so ./libort_attention.so fused.onnx
//
// It calls ONNX Runtime's C interface, so it needs no jar. With ONNX Runtime's Java binding, the one line that a fused
// model needs is `options.registerCustomOpLibrary(path)`. Paths are UTF-8 here; on Windows they would be UTF-16.
import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_FLOAT;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.FunctionDescriptor;
import java.lang.foreign.Linker;
import java.lang.foreign.MemoryLayout;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.SymbolLookup;
import java.util.Arrays;
import java.util.stream.Stream;

public class Embed {
  // Places in the table OrtApi of onnxruntime_c_api.h, which only ever grows at its end.
  static final int GET_ERROR_MESSAGE = 2, CREATE_ENV = 3, CREATE_SESSION = 7, RUN = 9, CREATE_SESSION_OPTIONS = 10;
  static final int CREATE_TENSOR = 49, GET_TENSOR_DATA = 51, GET_ELEMENT_COUNT = 64, GET_TYPE_AND_SHAPE = 65;
  static final int CREATE_CPU_MEMORY_INFO = 69, REGISTER_CUSTOM_OPS_LIBRARY = 228;
  static final int API_VERSION = 18, LOG_WARNINGS = 2, INT64 = 7;
  static final Arena ARENA = Arena.global();
  static MemorySegment api;

  public static void main(String[] paths) throws Throwable {
    if (paths.length != 3) {
      System.err.println("usage: Embed ONNXRUNTIME LIBRARY MODEL");
      System.exit(2);
    }
    MemorySegment base = invoke(SymbolLookup.libraryLookup(paths[0], ARENA).find("OrtGetApiBase").orElseThrow());
    api = invoke(base.getAtIndex(ADDRESS, 0), API_VERSION);
    MemorySegment environment = create(CREATE_ENV, LOG_WARNINGS, text("Embed"));
    MemorySegment options = create(CREATE_SESSION_OPTIONS);
    call(REGISTER_CUSTOM_OPS_LIBRARY, options, text(paths[1])); // the only line that a fused model needs
    MemorySegment session = create(CREATE_SESSION, environment, text(paths[2]), options);

    MemorySegment names = list(text("input_ids"), text("attention_mask"));
    MemorySegment inputs = list(twoRows(1, 2, 3, 4, 5, 6, 0, 0), twoRows(1, 1, 1, 1, 1, 1, 0, 0));
    MemorySegment wanted = list(text("sentence_embedding"));
    MemorySegment output = create(RUN, session, MemorySegment.NULL, names, inputs, 2L, wanted, 1L);
    MemorySegment count = ARENA.allocate(JAVA_LONG);
    call(GET_ELEMENT_COUNT, create(GET_TYPE_AND_SHAPE, output), count);
    MemorySegment data = create(GET_TENSOR_DATA, output).reinterpret(count.get(JAVA_LONG, 0) * Float.BYTES);
    System.out.println(Arrays.toString(data.toArray(JAVA_FLOAT)));
  }

  static MemorySegment twoRows(long... values) throws Throwable {
    MemorySegment data = ARENA.allocateFrom(JAVA_LONG, values);
    MemorySegment shape = ARENA.allocateFrom(JAVA_LONG, 2, values.length / 2);
    return create(CREATE_TENSOR, create(CREATE_CPU_MEMORY_INFO, 0, 0), data, data.byteSize(), shape, 2L, INT64);
  }

  static MemorySegment text(String value) {
    return ARENA.allocateFrom(value);
  }

  static MemorySegment list(MemorySegment... pointers) {
    MemorySegment array = ARENA.allocate(ADDRESS, pointers.length);
    for (int i = 0; i < pointers.length; ++i) array.setAtIndex(ADDRESS, i, pointers[i]);
    return array;
  }

  /** Calls a function of OrtApi that writes its result to its last argument. The result is never released. */
  static MemorySegment create(int place, Object... arguments) throws Throwable {
    MemorySegment result = ARENA.allocate(ADDRESS);
    call(place, Stream.concat(Arrays.stream(arguments), Stream.of(result)).toArray());
    return result.get(ADDRESS, 0);
  }

  static void call(int place, Object... arguments) throws Throwable {
    MemorySegment status = invoke(api.getAtIndex(ADDRESS, place), arguments);
    if (status.address() != 0) {
      throw new IllegalStateException(invoke(api.getAtIndex(ADDRESS, GET_ERROR_MESSAGE), status).getString(0));
    }
  }

  /** Calls a C function that returns a pointer. An Integer is passed as an int, and a Long as a size_t. */
  static MemorySegment invoke(MemorySegment function, Object... arguments) throws Throwable {
    MemoryLayout[] types = Arrays.stream(arguments)
                               .map(each
                                   -> each instanceof Integer ? JAVA_INT
                                       : each instanceof Long ? JAVA_LONG
                                                              : ADDRESS)
                               .toArray(MemoryLayout[] ::new);
    var handle = Linker.nativeLinker().downcallHandle(function, FunctionDescriptor.of(ADDRESS, types));
    return ((MemorySegment) handle.invokeWithArguments(arguments)).reinterpret(Long.MAX_VALUE);
  }
}
