import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.net.HttpURLConnection;
import java.net.InetSocketAddress;
import java.net.Proxy;
import java.net.URI;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.sql.Statement;
import java.time.LocalDateTime;
import java.time.format.DateTimeFormatter;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Executors;
import java.util.concurrent.LinkedBlockingQueue;

/** Runs a statement for each request, and logs text as log4j does. It also plays the payment gateway. */
public class Orders {
    static final DateTimeFormatter TIME = DateTimeFormatter.ofPattern("yyyy-MM-dd HH:mm:ss,SSS");
    static final Map<String, String> STATEMENTS = Map.of(
        "GET /api/products", "SELECT id, name, cents FROM products WHERE category = %s %% 12 ORDER BY name LIMIT 20",
        "GET /api/products/", "SELECT name, category, cents FROM products WHERE id = %s",
        "GET /api/search", "SELECT id, name FROM products WHERE name ILIKE '%%%s%%' LIMIT 10",
        "GET /api/cart", "SELECT product_id FROM cart_items WHERE user_id = %s",
        "POST /api/checkout", "INSERT INTO orders (user_id, state) VALUES (%s, 'pending')",
        "POST /api/cart/items", "INSERT INTO cart_items (user_id, product_id) VALUES (%s, 1)",
        "GET /api/orders/", "SELECT user_id, state FROM orders WHERE id = %s",
        "GET /api/reviews", "SELECT avg(stars), count(*) FROM reviews WHERE product_id = %s",
        "POST /api/login", "SELECT name FROM users WHERE id = %s");
    static final BlockingQueue<Connection> pool = new LinkedBlockingQueue<>();
    static int port;

    static class PaymentException extends Exception {
        PaymentException(String message, Throwable cause) {
            super(message, cause);
        }
    }

    public static void main(String[] arguments) throws Exception {
        port = Integer.parseInt(arguments[0]);
        String database = "jdbc:postgresql://127.0.0.1:" + arguments[1] + "/postgres?user=shop&preferQueryMode=simple";
        for (int i = 0; i < 10; i++) {
            pool.add(DriverManager.getConnection(database));
        }
        HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", port), 0);
        server.createContext("/api", Orders::serve);
        server.createContext("/gateway", Orders::gateway);
        server.setExecutor(Executors.newFixedThreadPool(32));
        server.start();
        log("INFO", "Application", "", "Started on port " + port);
    }

    static void serve(HttpExchange exchange) throws IOException {
        long began = System.nanoTime();
        String traceparent = exchange.getRequestHeaders().getFirst("traceparent");
        String trace = traceparent.split("-")[1];
        String request = exchange.getRequestMethod() + " " + exchange.getRequestURI().getPath();
        String id = exchange.getRequestURI().toString().replaceAll("\\D", "");
        int status;
        try {
            String statement = STATEMENTS.get(request.replaceAll("\\d", "")).formatted(id);
            status = execute(statement + " /*traceparent='" + traceparent + "'*/") ? 200 : 404;
            Thread.sleep(Integer.parseInt(exchange.getRequestHeaders().getFirst("x-work-ms")));
            if (request.endsWith("/checkout")) {
                charge(trace, id, Integer.parseInt(exchange.getRequestHeaders().getFirst("x-hang-ms")));
            }
        } catch (PaymentException | SQLException | InterruptedException error) {
            StringWriter stack = new StringWriter();
            error.printStackTrace(new PrintWriter(stack));
            log("ERROR", "OrderController", trace, "Could not place the order of user " + id + "\n" + stack.toString().strip());
            status = 500;
        }
        long millis = (System.nanoTime() - began) / 1_000_000;
        log("INFO", "RequestLogger", trace, "Completed " + request + " status=" + status + " in " + millis + "ms");
        exchange.sendResponseHeaders(status, 0);
        exchange.getResponseBody().write(new byte[status == 200 ? 200 + Math.floorMod(request.hashCode() + id.hashCode(), 4000) : 48]);
        exchange.close();
    }

    /** Returns whether it found or wrote a row. */
    static boolean execute(String sql) throws SQLException, InterruptedException {
        Connection connection = pool.take();
        try (Statement statement = connection.createStatement()) {
            return !statement.execute(sql) || statement.getResultSet().next();
        } finally {
            pool.add(connection);
        }
    }

    static void charge(String trace, String user, int hangMillis) throws PaymentException {
        log("INFO", "PaymentClient", trace, "Charging the card of user " + user);
        try {
            URI gateway = URI.create("http://127.0.0.1:" + port + (hangMillis > 0 ? "/gateway/down" : "/gateway"));
            HttpURLConnection connection = (HttpURLConnection) gateway.toURL().openConnection(Proxy.NO_PROXY);
            connection.setReadTimeout(hangMillis);
            connection.getInputStream().close();
        } catch (IOException error) {
            throw new PaymentException("The payment gateway did not answer", error);
        }
    }

    static void gateway(HttpExchange exchange) throws IOException {
        if (!exchange.getRequestURI().getPath().endsWith("/down")) {
            exchange.sendResponseHeaders(204, -1);
            exchange.close();
        }
    }

    static void log(String level, String logger, String trace, String message) {
        System.out.print("%s %-5s [%s] com.example.shop.%s [trace_id=%s] - %s\n".formatted(
            TIME.format(LocalDateTime.now()), level, Thread.currentThread().getName(), logger, trace, message));
    }
}
