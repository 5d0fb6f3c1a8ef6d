// Passes each request on to the orders service, and logs JSON as a Node web framework does.
const http = require("node:http");

const [port, ordersPort] = process.argv.slice(2).map(Number);

function log(level, msg, fields) {
  console.log(JSON.stringify({ level, time: Date.now(), pid: 1, ...fields, msg }));
}

function serve(request, response) {
  const began = performance.now();
  const { method, url, headers } = request;
  const trace_id = headers.traceparent.split("-")[1];
  const route = url.split("?")[0].replace(/\d+/, ":id");
  log("info", "incoming request", { trace_id, method, url, client: headers["x-forwarded-for"] });

  function answer(upstream) {
    const status = upstream.statusCode >= 500 ? 502 : upstream.statusCode;
    response.on("finish", () => {
      const fields = { trace_id, method, route, status, duration_ms: +(performance.now() - began).toFixed(1) };
      if (status < 500) return log("info", "request completed", fields);
      const { name, message, stack } = new Error(`orders answered ${upstream.statusCode}`);
      log("error", "request failed", { ...fields, err: { type: name, message, stack } });
    });
    upstream.pipe(response.writeHead(status));
  }
  const options = { host: "127.0.0.1", port: ordersPort, method, path: url, headers, agent: false };
  request.pipe(http.request(options, answer));
}

http.createServer(serve).listen(port, "127.0.0.1", () => log("info", "server listening", { port }));
