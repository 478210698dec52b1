#!/usr/bin/env node
// Gives the npm build of solc the command line of the native one, which Ape and Forge expect.
// Its answers are kept in .cache/solc, since a compilation takes up to a minute.
const { createHash } = require("node:crypto");
const fs = require("node:fs");
const path = require("node:path");
const { parseArgs } = require("node:util");

const CACHE = path.join(__dirname, "../.cache/solc");
const { values: flags } = parseArgs({ strict: false, options: { "base-path": { type: "string" } } });

const digest = (value) => createHash("sha256").update(JSON.stringify(value)).digest("hex");

function readImport(name) {
  try {
    return { contents: fs.readFileSync(path.resolve(flags["base-path"] ?? ".", name), "utf8") };
  } catch (error) {
    return { error: error.message };
  }
}

// The compiler also reads files that the question does not hold, so an answer stands only while those do.
function remembered(question, answer) {
  const file = path.join(CACHE, `${digest([require("solc/package.json").version, question])}.json`);
  if (fs.existsSync(file)) {
    const { imports, output } = JSON.parse(fs.readFileSync(file, "utf8"));
    if (imports.every(([name, hash]) => digest(readImport(name)) === hash)) return output;
  }
  const imports = [];
  const output = answer(require("solc"), (name) => {
    const read = readImport(name);
    imports.push([name, digest(read)]);
    return read;
  });
  fs.mkdirSync(CACHE, { recursive: true });
  fs.writeFileSync(`${file}.${process.pid}`, JSON.stringify({ imports, output }), { flush: true });
  fs.renameSync(`${file}.${process.pid}`, file);
  return output;
}

if (flags.version) {
  const version = remembered(null, (solc) => solc.version().replace(".Emscripten.clang", ""));
  console.log(`solc, the solidity compiler commandline interface\nVersion: ${version}`);
} else if (flags["standard-json"]) {
  require("node:stream/consumers")
    .text(process.stdin)
    .then((input) => remembered(input, (solc, read) => solc.compile(input, { import: read })))
    .then((output) => process.stdout.write(output));
} else {
  console.log("Usage: solc --version | --standard-json [--base-path PATH]");
}
