name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm, macos-15-intel, macos-latest]
        include:
          - { runner: windows-latest, msys2: ucrt64, compiler: gcc }
          - { runner: windows-11-arm, msys2: clangarm64, compiler: clang }
    steps:
      - uses: actions/checkout@v4
      - if: matrix.msys2
        id: msys2
        uses: msys2/setup-msys2@v2
        with:
          msystem: ${{ matrix.msys2 }}
          pacboy: ${{ matrix.compiler }}:p
      - if: matrix.msys2
        name: Put the compiler on the path
        shell: bash
        env:
          FOLDER: ${{ steps.msys2.outputs.msys2-location }}\${{ matrix.msys2 }}\bin
          COMPILER: ${{ matrix.compiler }}
        run: |
          echo "$FOLDER" >> "$GITHUB_PATH"
          echo "CC=$COMPILER" >> "$GITHUB_ENV"
      - uses: pypa/cibuildwheel@v3.2.1
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
