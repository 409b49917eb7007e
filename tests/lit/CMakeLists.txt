find_program(ATTNC_LIT NAMES lit llvm-lit lit.py NAMES_PER_DIR
             HINTS ${LLVM_TOOLS_BINARY_DIR} ${LLVM_INSTALL_PREFIX}/build/utils/lit REQUIRED)

add_test(NAME lit
         COMMAND ${ATTNC_LIT} --succinct --verbose --no-progress-bar
                 --path ${LLVM_TOOLS_BINARY_DIR} --param build=${PROJECT_BINARY_DIR}
                 ${CMAKE_CURRENT_SOURCE_DIR})
