cmake_minimum_required(VERSION 3.25)
project(softsign C)
find_package(Ferrule REQUIRED)
# The installed folder is the Python package. With BUNDLE, its users need no Ferrule.
ferrule_add_library(softsign MANIFEST ops.yaml DESTINATION softsign BUNDLE)
