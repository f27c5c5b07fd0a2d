-- Returns the value up to the offset ARGV[1], its expiry and the time. A value of another type
-- reads as empty, and so as damaged.

local value = redis.pcall('GETRANGE', KEYS[1], 0, ARGV[1])
if type(value) ~= 'string' then
  value = ''
end
return { value, redis.call('PEXPIRETIME', KEYS[1]), redis.call('TIME') }
