#include "compiler/Compiler.h"
#include "runtime/api/Boundary.h"
#include "runtime/api/Options.h"

using namespace attnc;

int64_t attnc_length_class(int64_t length) { return lengthClass(length); }

int64_t attnc_query_length_class(int64_t length) { return queryLengthClass(length); }

attnc_status attnc_graph_create_attention(const attnc_attention_options* options,
                                          attnc_graph** graph) {
  return api::guarded([&] {
    attnc_graph*& result = api::resultIn(graph, "graph");
    result = new attnc_graph{{api::readOptions(options)}, "attention"};
  });
}

attnc_status attnc_graph_create_merge(const attnc_merge_options* options, attnc_graph** graph) {
  return api::guarded([&] {
    attnc_graph*& result = api::resultIn(graph, "graph");
    result = new attnc_graph{{api::readOptions(options)}, "merge"};
  });
}

attnc_status attnc_graph_create_write(const attnc_write_options* options, attnc_graph** graph) {
  return api::guarded([&] {
    attnc_graph*& result = api::resultIn(graph, "graph");
    result = new attnc_graph{{api::readOptions(options)}, "write"};
  });
}

attnc_status attnc_graph_parse(const char* text, size_t size, const char* file_name,
                               attnc_graph** graph) {
  return api::guarded([&] {
    attnc_graph*& result = api::resultIn(graph, "graph");
    const std::string_view source(&api::required(text, "text"), size);
    const char* name = file_name != nullptr ? file_name : "graph";
    Program::parse(source, name);
    result = new attnc_graph{{std::string(source)}, name};
  });
}

attnc_status attnc_graph_create_backward(const attnc_graph* forward, const char* const* inputs,
                                         size_t count, int deterministic, attnc_graph** graph) {
  return api::guarded([&] {
    attnc_graph*& result = api::resultIn(graph, "graph");
    std::vector<std::string> names;
    for (const char* name : std::span(&api::required(inputs, "inputs"), count))
      names.emplace_back(&api::required(name, "an entry of inputs"));
    if (names.empty()) refuse("'inputs' is empty; name the inputs whose gradients you need");
    KernelRequest request = api::required(forward, "forward").request;
    if (!request.gradients.empty()) request = {forward->text};
    request.gradients = std::move(names);
    request.deterministic = deterministic != 0;
    std::string text = textOf(request, forward->fileName);
    result = new attnc_graph{std::move(request), "backward", std::move(text)};
  });
}

const char* attnc_graph_text(const attnc_graph* graph) {
  return graph != nullptr ? graph->text.c_str() : "";
}

void attnc_graph_destroy(attnc_graph* graph) { delete graph; }
