# Node serves HTTP, runs a worker thread and watches a file.
node - <<'JAVASCRIPT'
const fs = require("fs");
const { once } = require("events");
const { Worker } = require("worker_threads");

async function main() {
  const server = require("http").createServer((_, response) => response.end("served"));
  await once(server.listen(0, "127.0.0.1"), "listening");
  console.log(await (await fetch(`http://127.0.0.1:${server.address().port}`)).text());
  const worker = new Worker("require('worker_threads').parentPort.postMessage(42)", { eval: true });
  console.log(await once(worker, "message"));
  const change = once(fs.watch("."), "change");
  fs.writeFileSync("watched", "");
  console.log((await change)[1]);
  process.exit();
}
main();
JAVASCRIPT
