#!/usr/bin/env node
// Gives the npm build of solc the command line of the native one, which Ape and Forge expect.
const fs = require("node:fs");
const path = require("node:path");
const { parseArgs } = require("node:util");

const { values: flags } = parseArgs({ strict: false, options: { "base-path": { type: "string" } } });

function readImport(name) {
  try {
    return { contents: fs.readFileSync(path.resolve(flags["base-path"] ?? ".", name), "utf8") };
  } catch (error) {
    return { error: error.message };
  }
}

if (flags.version) {
  const version = require("solc").version().replace(".Emscripten.clang", "");
  console.log(`solc, the solidity compiler commandline interface\nVersion: ${version}`);
} else if (flags["standard-json"]) {
  require("node:stream/consumers")
    .text(process.stdin)
    .then((input) => process.stdout.write(require("solc").compile(input, { import: readImport })));
} else {
  console.log("Usage: solc --version | --standard-json [--base-path PATH]");
}
