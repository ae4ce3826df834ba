# A script that copies the object FROM to TO, with SUFFIX on the symbols whose letters in nm are among KINDS. Templates and
# inline functions have one name in each build of a file, so the linker would let one dtype or tier run another's code.
execute_process(COMMAND "${NM}" --portability "${FROM}" OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\n_Z[^ ]+ [${KINDS}]" names "\n${listing}")
list(TRANSFORM names REPLACE "\n([^ ]+) ." "\\1 \\1.${SUFFIX}\n")
list(REMOVE_DUPLICATES names)
string(JOIN "" table "# old new\n" ${names})
file(WRITE "${TO}.names" "${table}")
execute_process(COMMAND "${OBJCOPY}" "--redefine-syms=${TO}.names" "${FROM}" "${TO}" COMMAND_ERROR_IS_FATAL ANY)
