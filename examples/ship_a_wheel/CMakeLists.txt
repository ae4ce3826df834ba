cmake_minimum_required(VERSION 3.25)
project(softsign C)
find_package(Ferrule REQUIRED)
# The installed folder is the Python package.
ferrule_add_library(softsign MANIFEST ops.yaml DESTINATION softsign)
